"""A snapshot's archive as a tree of files. It is read into memory, so no name reaches the disk."""

import os
import posixpath
import tarfile
import zlib

from .._errors import TopologyError
from ._linux.files import Tree

_MAX_BYTES = 256 << 20  # docs/api.md states these.
_MAX_ENTRIES = 500_000
_MAX_LINKS = 40  # followed in one path, as in Linux
_MAX_DEPTH = 64


class Archive(Tree):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._files: dict[str, bytes] = {}
        self._links: dict[str, str] = {}
        self._folders: dict[str, set[str]] = {"": set()}
        self.is_ours = True  # whether it is as `aiocpu snapshot` writes one
        try:
            with tarfile.open(self.root) as archive:
                self._load(archive)
        except (tarfile.TarError, EOFError, ValueError, zlib.error) as error:
            raise TopologyError(
                f"{self.root!r} is a file, and no snapshot ({str(error).partition(':')[0]}). Pass "
                "the .tar.gz that `aiocpu snapshot` wrote, or the folder that it unpacks to."
            ) from error
        top = self._folders[""] - {"proc", "sys"}
        if len(self._folders[""]) == len(top) == 1 and min(top) in self._folders:
            self._top = min(top)  # Someone has packed the folder that they had unpacked it to.
        else:
            self._top = ""

    def _load(self, archive: tarfile.TarFile) -> None:
        size = 0
        for count, entry in enumerate(archive, 1):
            size += entry.size
            if size > _MAX_BYTES or count > _MAX_ENTRIES or entry.name.count("/") > _MAX_DEPTH:
                raise ValueError(f"it unpacks to over {_MAX_BYTES >> 20} MiB, or too many names")
            self.is_ours &= not (entry.mtime or entry.uname)
            path = posixpath.normpath(f"/{entry.name}").lstrip("/")
            if entry.isdir():
                self._folders.setdefault(path, set())
            elif entry.issym() or entry.islnk():
                self._links[path] = entry.linkname if entry.issym() else f"/{entry.linkname}"
            elif (file := archive.extractfile(entry)) is not None:
                self._files[path] = file.read()
            while path:
                path, name = posixpath.split(path)
                self._folders.setdefault(path, set()).add(name)

    def _resolve(self, path: str) -> str | None:
        found, ahead, links = "", [*reversed(path.split("/")), self._top], 0
        while ahead:
            step = posixpath.normpath(f"/{found}/{ahead.pop()}").lstrip("/")
            if (target := self._links.get(step)) is None:
                found = step
            elif (links := links + 1) > _MAX_LINKS:
                return None
            else:
                found = "" if target.startswith("/") else found
                ahead += reversed(target.split("/"))
        return found

    def data(self, path: str) -> bytes | None:
        return None if (found := self._resolve(path)) is None else self._files.get(found)

    def names(self, path: str) -> list[str]:
        return [] if (found := self._resolve(path)) is None else list(self._folders.get(found, ()))

    def is_folder(self, path: str) -> bool:
        return self._resolve(path) in self._folders
