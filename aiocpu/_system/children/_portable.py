"""Any system that has no module of its own."""

import os
import threading
import time
from typing import IO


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
