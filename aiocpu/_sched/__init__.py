"""Decide what runs where. README.md has the states, and who writes what.

These names are the wall: the rest of the package imports nothing else from here.
"""

from .census import Census
from .job import Admission, Call, Job, Reservation, Runner, Sink, Slot
from .permits import Permit
from .routes import ONE_CORE_EACH, Request, Route, remember
from .scheduler import Scheduler
from .split import SplitJob, SplitSlot

__all__ = [
    "ONE_CORE_EACH",
    "Admission",
    "Call",
    "Census",
    "Job",
    "Permit",
    "Request",
    "Reservation",
    "Route",
    "Runner",
    "Scheduler",
    "Sink",
    "Slot",
    "SplitJob",
    "SplitSlot",
    "remember",
]
