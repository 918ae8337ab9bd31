"""The exceptions and warnings that aiocpu raises on its own account."""


class AiocpuError(Exception):
    """Base of aiocpu's own errors. What your function raises is never wrapped in one."""


class RuntimeClosed(AiocpuError, RuntimeError):
    """The runtime or batcher is not open, or closing it cut this work short.

    It may be unstarted, closed, or inherited from the parent of this forked process.
    """


class Overloaded(AiocpuError):
    """The work was refused, and none of it has run.

    ``max_pending``, ``max_queue_wait`` or ``max_streams`` was reached, or the system could not
    start a stream's thread.
    """


class TopologyError(AiocpuError):
    """A ``root`` or a stored dict does not describe a machine."""


class AiocpuWarning(RuntimeWarning):
    """The work goes on, but something about it is probably not what was intended."""
