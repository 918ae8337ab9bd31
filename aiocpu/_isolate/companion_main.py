"""The program of a companion process: run each chunk that arrives, until the socket closes."""

from __future__ import annotations

import contextlib
import contextvars
import mmap
import os
import pickle
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .._checks import name_of
from .._native.team import Team
from .._system import die_with, get_mask, set_mask
from .._system.masks import assume_process_mask
from .._workers import imports
from .._workers.worker import Host, Worker, this_thread
from ..topology import Cpu
from .companion import unpicklable
from .remote_errors import pack_error
from .wire import Parts, can_pack, pack, receive, send, unpack


class _RemoteHost(Host):
    cpu: Cpu
    cpus: tuple[int, ...]
    pinned: bool
    unpinned: frozenset[int]

    def __init__(self, stop_flag: mmap.mmap) -> None:
        super().__init__()
        self.index = self.count = 0
        self._stop_flag = stop_flag
        self._functions: dict[int, Callable[..., Any]] = {}
        self._team: Team | None = None  # from the first call that needs its libraries sized
        self._needs_sizing = self._is_lifted = False

    def worker(self) -> Worker:
        return Worker._at(self, None, self.index, self.count, self.cpu, self.cpus, self.pinned)

    @contextlib.contextmanager
    def lift_pin(self, *, fully: bool = False) -> Iterator[None]:
        mask, pinned, was_lifted = get_mask() or (), self.pinned, self._is_lifted
        set_mask(self.unpinned)
        self.pinned, self._is_lifted = False, was_lifted or fully
        try:
            yield
        finally:
            set_mask(mask)
            self.pinned, self._is_lifted = pinned, was_lifted
            if self._team is not None:
                self._team.note_lifted()

    def lifts_imports(self) -> bool:
        return self._team is not None and not self._is_lifted

    def after_import(self) -> None:
        if self._team is not None:
            self._team.refit()

    def alert(self) -> bool:
        return False  # Its team is fitted before every chunk anyway.

    def before_fork(self) -> None:
        if self._team is not None:
            self._team.disband()

    def after_fork_in_child(self) -> None:
        set_mask(self.unpinned)

    def _fit_team(self) -> None:
        if self._needs_sizing and self._team is None:
            self._team = Team(self)
            imports.install()
        if self._team is not None:
            assume_process_mask(self.unpinned)
            self._team.end_chunk()
            mask = frozenset(get_mask() or self.unpinned)
            count = len(self.cpus) if self._needs_sizing else None
            self._team.fit(count, None if mask == self.unpinned else mask)

    def answer(self, header: Parts, function: Parts, items: Parts) -> list[Parts]:
        token, expired, changed, self.index, self.count, star, stoppable = pickle.loads(header[0])
        if changed:
            self.cpu, self.cpus, self._needs_sizing, self.pinned, self.unpinned = changed[:5]
            sys.path[:] = changed[5]
        for old in expired:
            del self._functions[old]
        out: list[Any] = []
        error: Parts = []
        try:
            self._fit_team()
            if function:
                self._functions[token] = unpack(function)
            stop_flag = self._stop_flag if stoppable else b"\0"
            _call_each(self._functions[token], unpack(items), out, star, stop_flag)
        except BaseException as raised:
            error = pack_error(raised)
        try:
            results = pack(out, outbound=False)
        except Exception as raised:
            good = next((i for i, result in enumerate(out) if not can_pack(result)), 0)
            results = pack(out[:good], outbound=False)
            error = pack_error(
                unpicklable(f"the result of {name_of(self._functions[token])}", raised)
            )
        return [[b"loaded"] if token in self._functions else [], results, error]


def _call_each(
    fn: Callable[..., Any], items: list[Any], out: list[Any], star: bool, stop: mmap.mmap | bytes
) -> None:
    fresh = contextvars.Context
    for item in items:
        if stop[0]:
            return
        out.append(fresh().run(fn, *item) if star else fresh().run(fn, item))


def main(channel_fd: int, flag_fd: int, parent: int) -> None:
    die_with(parent)  # A closed socket only ends a companion that is idle.
    del sys.argv[1:]
    host = this_thread.host = _RemoteHost(mmap.mmap(flag_fd, 1))
    os.close(flag_fd)
    channel = socket.socket(fileno=channel_fd)
    # A child that kept the socket open would hide this process's death from the parent.
    channel.set_inheritable(False)
    os.register_at_fork(after_in_child=lambda: _close_in_child(channel))
    with channel, channel.makefile("rb") as stream, contextlib.suppress(EOFError, ConnectionError):
        while True:
            reply = host.answer(*receive(stream))
            for output in (sys.stdout, sys.stderr):
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    output.flush()
            send(channel, *reply)
            del reply


def _close_in_child(channel: socket.socket) -> None:
    if channel.fileno() >= 0:
        os.close(channel.detach())
