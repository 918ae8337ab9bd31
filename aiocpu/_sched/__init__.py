"""Decide what runs where. README.md has the states, and who writes what.

These names are the wall: the rest of the package imports nothing else from here.
"""

from .census import Census
from .fork import TINY_PIECE_SECONDS, ForkJob, ForkSlot, PhasedJob
from .job import Admission, Call, Job, Reservation, Runner, Sink, Slot
from .permits import Permit
from .routes import ONE_CORE_EACH, Request, Route, remember
from .scheduler import Scheduler
from .slow_cores import is_quicker_to_leave, lead_over
from .split import SplitJob, SplitSlot

__all__ = [
    "ONE_CORE_EACH",
    "TINY_PIECE_SECONDS",
    "Admission",
    "Call",
    "Census",
    "ForkJob",
    "ForkSlot",
    "Job",
    "Permit",
    "PhasedJob",
    "Request",
    "Reservation",
    "Route",
    "Runner",
    "Scheduler",
    "Sink",
    "Slot",
    "SplitJob",
    "SplitSlot",
    "is_quicker_to_leave",
    "lead_over",
    "remember",
]
