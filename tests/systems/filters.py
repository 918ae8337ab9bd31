"""Put a seccomp filter on this process, for good. Only for the scripts that tests start."""

import ctypes
import errno
import os
import struct

KILL, REFUSE, ALLOW = 0x80000000, 0x50000 | errno.EPERM, 0x7FFF0000
NUMBERS = {
    "x86_64": {"mask": 203, "nice": 141, "slice": 314, "eventfd": 290, "bind": 49},
    "aarch64": {"mask": 122, "nice": 140, "slice": 274, "eventfd": 19, "bind": 200},
}
RESOURCES = ("mask", "nice", "slice")

_LOAD_NUMBER, _SKIP_UNLESS_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2


def forbid(*calls, action=KILL):
    instruction = struct.Struct("HBBI").pack
    program = instruction(_LOAD_NUMBER, 0, 0, 0)
    for call in calls:
        program += instruction(_SKIP_UNLESS_EQUAL, 0, 1, NUMBERS[os.uname().machine][call])
        program += instruction(_RETURN, 0, 0, action)
    program += instruction(_RETURN, 0, 0, ALLOW)
    memory, prctl = ctypes.create_string_buffer(program), ctypes.CDLL(None).prctl
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(memory))
    assert not prctl(_NO_NEW_PRIVILEGES, ctypes.c_ulong(1), None, None, None)
    assert not prctl(_SET_SECCOMP, ctypes.c_ulong(_FILTER), header, None, None)
