"""Find the GPUs and other accelerators among a machine's PCI functions.

The kernel answers these few files from what it noted when it found the function, so reading them
needs no driver and wakes no sleeping device. Others there, such as `config`, would wake it.
"""

import re
from collections.abc import Collection

from .._device import Device, DeviceKind
from .files import Tree

_PCI_DIR = "sys/bus/pci/devices"
_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")

# Classes, without their last byte.
_DISPLAYS, _3D = range(0x0300, 0x0400), 0x0302
_CO_PROCESSOR, _ACCELERATOR = 0x0B40, 0x1200
_MISCELLANEOUS = (0x0000, 0x0880, 0x1180, 0xFF00)

_ATI = 0x1002
_VENDORS = {
    0x10DE: "nvidia",
    _ATI: "amd",
    0x1022: "amd",
    0x8086: "intel",
    0x1DA3: "habana",
    0x1D0F: "amazon",
    0x19E5: "huawei",
    0x17CB: "qualcomm",
    0x10EE: "xilinx",
    0x1E60: "hailo",
}
# Their displays only show a console: of a server's management chip, or of a virtual machine.
_CONSOLE_VENDORS = {
    *(0x1A03, 0x102B, 0x18CA, 0x126F, 0x19E5, 0x5333),  # ASPEED, Matrox, XGI, SMI, Huawei, S3
    *(0x1013, 0x1234, 0x1B36, 0x1AF4),  # QEMU's Cirrus, standard VGA, QXL and virtio
    *(0x15AD, 0x80EE, 0x1414, 0x1D0F, 0x1AB8),  # VMware, VirtualBox, Hyper-V, EC2, Parallels
}
_ATI_CONSOLES = (0x4752, 0x5159, 0x515E)  # Rage XL, Radeon 7000 and ES1000
# Accelerators whose class says nothing, by vendor: AWS Neuron, Coral Edge TPU and Ryzen AI.
_UNCLASSED = {
    0x1D0F: (0x7064, 0x7164, 0x7264, 0x7364),
    0x1AC1: (0x089A,),
    0x1022: (0x1502, 0x17F0),
}


def read_devices(tree: Tree, online: set[int], allowed: Collection[int]) -> tuple[Device, ...]:
    """In order of address. Most functions cost one read."""
    devices = []
    addresses = filter(_ADDRESS.fullmatch, tree.names(_PCI_DIR))
    for address in sorted(addresses, key=lambda each: (len(each), each)):  # Domains vary in length.
        base = f"{_PCI_DIR}/{address}"
        if (kind := _kind_of(tree, base)) is None:
            continue
        near = tree.cpu_list(f"{base}/local_cpulist") or tree.cpu_mask(f"{base}/local_cpus")
        cpus = online.intersection(near or online)
        vendor = tree.number(f"{base}/vendor")
        devices.append(
            Device(
                address=address,
                kind=kind,
                vendor=None if vendor is None else _VENDORS.get(vendor, f"{vendor:#06x}"),
                numa_node=tree.number(f"{base}/numa_node", 0),
                cpus=tuple(sorted(allowed if cpus.isdisjoint(allowed) else cpus)),
            )
        )
    return tuple(devices)


def _kind_of(tree: Tree, base: str) -> DeviceKind | None:
    if (number := tree.number(f"{base}/class", 0)) is None:
        return None
    code = number >> 8
    if not (code in _DISPLAYS or code in (_CO_PROCESSOR, _ACCELERATOR, *_MISCELLANEOUS)):
        return None
    vendor = tree.number(f"{base}/vendor") or 0
    if code in _MISCELLANEOUS:
        is_known = vendor in _UNCLASSED and tree.number(f"{base}/device") in _UNCLASSED[vendor]
        return "accelerator" if is_known else None
    if code not in _DISPLAYS:  # AMD's Instinct GPUs have no display, and so this class.
        return "gpu" if vendor == _ATI else "accelerator"
    is_console = vendor in _CONSOLE_VENDORS or (
        vendor == _ATI and tree.number(f"{base}/device") in _ATI_CONSOLES
    )
    return None if is_console and code != _3D else "gpu"
