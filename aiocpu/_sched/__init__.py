"""Decide what runs where. README.md has the states, and who writes what.

These names are the wall: the rest of the package imports nothing else from here.
"""

from .admission import MAX_STREAMS
from .census import Census
from .fork import ForkJob, ForkSlot, PhasedJob
from .job import Admission, Call, Job, Reservation, Runner, Sink, Slot, StreamJob
from .parallel import CHUNK_SECONDS
from .permits import NestedPermit, Permit
from .relief import BLOCKED_LOAD, IDLE_SECONDS, REVIEW_SECONDS
from .routes import ONE_CORE_EACH, PRIORITIES, Request, Route, remember
from .scheduler import Scheduler, Spilling
from .slow_cores import is_quicker_to_leave, lead_over
from .split import SplitJob, SplitSlot

__all__ = [
    "BLOCKED_LOAD",
    "CHUNK_SECONDS",
    "IDLE_SECONDS",
    "MAX_STREAMS",
    "ONE_CORE_EACH",
    "PRIORITIES",
    "REVIEW_SECONDS",
    "Admission",
    "Call",
    "Census",
    "ForkJob",
    "ForkSlot",
    "Job",
    "NestedPermit",
    "Permit",
    "PhasedJob",
    "Request",
    "Reservation",
    "Route",
    "Runner",
    "Scheduler",
    "Sink",
    "Slot",
    "Spilling",
    "SplitJob",
    "SplitSlot",
    "StreamJob",
    "is_quicker_to_leave",
    "lead_over",
    "remember",
]
