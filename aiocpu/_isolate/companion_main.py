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
from .._system import die_with, get_mask, set_mask
from .._workers.worker import Host, Worker, this_thread
from ..topology import Cpu
from .companion import unpicklable
from .remote_errors import pack_error
from .wire import Parts, can_pack, pack, receive, send, unpack


class _RemoteHost(Host):
    cpu: Cpu
    pinned: bool
    unpinned: frozenset[int]

    def __init__(self, stop_flag: mmap.mmap) -> None:
        super().__init__()
        self.index = self.count = 0
        self._stop_flag = stop_flag
        self._functions: dict[int, Callable[..., Any]] = {}

    def worker(self) -> Worker:
        return Worker._at(self, None, self.index, self.count, self.cpu, self.pinned)

    @contextlib.contextmanager
    def lift_pin(self) -> Iterator[None]:
        before, pinned = get_mask() or (), self.pinned
        set_mask(self.unpinned)
        self.pinned = False
        try:
            yield
        finally:
            set_mask(before)
            self.pinned = pinned

    def answer(self, header: Parts, function: Parts, items: Parts) -> list[Parts]:
        token, expired, changed, self.index, self.count, star, stoppable = pickle.loads(header[0])
        if changed:
            self.cpu, self.pinned, self.unpinned, sys.path[:] = changed
        for old in expired:
            del self._functions[old]
        out: list[Any] = []
        error: Parts = []
        try:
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
