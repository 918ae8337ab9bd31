"""The words that a compiled chain shares between Python and its workers' native loops.

They are one array of 64-bit integers: a header, a row for each step, and a row for each slot.
"""

ROW = 8  # words; a cache line

# The header
STEP = 0  # the first that has pieces to end. Its last worker raises it.
STOPPED = 1  # by anyone, and only ever to 1
STEPS = 2
BELL = 3  # a descriptor that wakes the caller's loop. If it is 0, nobody stands by.

# A step's row. Workers add to the last two. The rest are fixed before any piece runs.
ENTRY, ARGS, EXTENT, COUNT, SIZE, CURSOR, ENDED = range(7)

# A slot's row
ALLOWANCE = 0  # nanoseconds that its chunk may last. The scheduler sets it.
FASTER = 1  # how many faster cores the job has
RATIO = 2  # their speed over its own, in units of 1 / RATIO_SCALE
DONE = 3  # pieces that its chunk has ended
PIECE = 4  # that it took last, in the step that STEP names
HAS_WAITED = 5  # whether it left its chunk for want of a piece
NEXT = 6  # IS_HERE once its worker has come; then perhaps the address of the row to go on to
BASE = 7  # the address of these words, for a worker that goes on to them

IS_HERE = 1
RATIO_SCALE = 1024
NO_LIMIT = 2**62
