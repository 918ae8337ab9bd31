"""Any system that has no module of its own: no pins, and no priorities for single threads."""

import os
import socket
import threading
import time
from collections.abc import Collection
from functools import partial
from typing import IO

from .bell import Bell

HAS_THREAD_CLOCKS = False


def get_mask(thread_id: int = 0) -> set[int] | None:
    return None


def set_mask(cpus: Collection[int], thread_id: int = 0) -> str | None:
    return "this system has no thread affinity"


def lower_priority() -> tuple[int, int] | None:
    return None  # Here, nice would slow the whole process.


def cpu_seconds(number: int, *, is_process: bool) -> float:
    return 0.0


def is_running(thread_id: int) -> bool:
    return True


def seconds_preempted(thread_id: int) -> float:
    return 0.0


def has_children(thread_id: int) -> bool:
    return False


def sleep_with_gil(seconds: float) -> None:
    pass


def library_bytes() -> int | None:
    return None


def claim_name(name: str) -> socket.socket | None:
    return None


def open_bell() -> Bell | None:
    if os.name != "posix":  # Windows loops cannot poll a pipe.
        return None
    readable, writable = os.pipe()
    os.set_blocking(readable, False)
    os.set_blocking(writable, False)
    return Bell(
        readable, writable, partial(os.write, writable, b"!"), partial(os.read, readable, 256)
    )


def anonymous_file(size: int) -> IO[bytes]:
    import tempfile  # It brings shutil and the compressors along, which most programs never need.

    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(size)
    return file


def open_mapped_file(address: int, flags: int) -> tuple[int, int, str | None] | None:
    raise NotImplementedError


def die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
