"""Size and bind the threads of native libraries. docs/process.md says what users may notice.

`catalog` finds the loaded libraries and gives each an adapter. Most have a size for each calling
thread, which that thread's `Team` sets. A few have one pool for the process, which `POOLS` shares.
"""
