"""The immutable description of one accelerator."""

from dataclasses import dataclass
from typing import Literal

DeviceKind = Literal["gpu", "accelerator"]


@dataclass(frozen=True)
class Device:
    """A GPU or another accelerator on the PCI bus. What is unknown is None."""

    address: str
    """Its PCI address, such as "0000:3b:00.0"."""
    kind: DeviceKind
    """Either "gpu" or "accelerator"."""
    vendor: str | None
    """Its maker: a name such as "nvidia", "amd" or "intel", or else a PCI id such as "0x1e58"."""
    numa_node: int | None
    """The number of the NUMA node that it is attached to."""
    cpus: tuple[int, ...]
    """The online CPUs next to it. If this process may use none of those, the ones that it may."""
