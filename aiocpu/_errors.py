"""The exceptions and warnings that aiocpu raises on its own account."""


class AiocpuError(Exception):
    """Base of aiocpu's own errors. What your function raises is never wrapped in one."""


class RuntimeClosed(AiocpuError, RuntimeError):
    """The runtime is not started, is closed, or belongs to the parent of this forked process."""


class Overloaded(AiocpuError):
    """``max_pending`` calls are already waiting. Nothing of the refused call has run."""


class WorkerCrashed(AiocpuError):
    """The companion process of an ``isolate=True`` call died. The item is not run again."""


class TopologyError(AiocpuError):
    """A root or a stored dict does not describe a machine."""


class AiocpuWarning(RuntimeWarning):
    """Results are right, but something did not work as asked."""


for _kind in (AiocpuError, RuntimeClosed, Overloaded, WorkerCrashed, TopologyError, AiocpuWarning):
    _kind.__module__ = "aiocpu"
