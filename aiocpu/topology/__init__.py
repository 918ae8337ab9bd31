"""What the machine is. Nothing here knows of threads or the pool."""

from ._cpu import Cpu
from ._device import Device
from ._model import Topology

__all__ = ["Cpu", "Device", "Topology"]
