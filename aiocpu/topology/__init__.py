"""What the machine is. Nothing here knows of threads or the pool."""

from ._model import Cpu, Topology

__all__ = ["Cpu", "Topology"]
