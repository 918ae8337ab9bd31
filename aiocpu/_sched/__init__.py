"""Decide what runs where. README.md has the states, and who writes what.

These names are the wall: the rest of the package imports nothing else from here.
"""

from .census import Census
from .fork import ForkJob, ForkSlot, PhasedJob
from .job import Admission, Call, Job, Reservation, Runner, Sink, Slot, StreamJob
from .look import SOON_SECONDS, Look
from .operations import Services
from .parallel import CHUNK_SECONDS
from .pending import Deadlines
from .permits import NestedPermit, Permit, ReliefPermit, Sleep, do_nothing
from .routes import ONE_CORE_EACH, PRIORITIES, ReplacedPool, Request, Route, remember
from .rules import deadlocks
from .rules.actors import Copy, Mailbox
from .rules.admission import MAX_STREAMS
from .rules.relief import IDLE_SECONDS, mark_context
from .rules.slow_cores import is_quicker_to_leave, lead_over
from .rules.turns import PATIENCE
from .scheduler import Scheduler
from .split import SplitJob, SplitSlot

__all__ = [
    "CHUNK_SECONDS",
    "IDLE_SECONDS",
    "MAX_STREAMS",
    "ONE_CORE_EACH",
    "PATIENCE",
    "PRIORITIES",
    "SOON_SECONDS",
    "Admission",
    "Call",
    "Census",
    "Copy",
    "Deadlines",
    "ForkJob",
    "ForkSlot",
    "Job",
    "Look",
    "Mailbox",
    "NestedPermit",
    "Permit",
    "PhasedJob",
    "ReliefPermit",
    "ReplacedPool",
    "Request",
    "Reservation",
    "Route",
    "Runner",
    "Scheduler",
    "Services",
    "Sink",
    "Sleep",
    "Slot",
    "SplitJob",
    "SplitSlot",
    "StreamJob",
    "deadlocks",
    "do_nothing",
    "is_quicker_to_leave",
    "lead_over",
    "mark_context",
    "remember",
]
