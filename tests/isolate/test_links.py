"""The stream between a worker and its companion, with both ends in this process."""

import contextlib
import errno
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from aiocpu._system import children

from ..support import PATIENCE
from .systems import posix_only


@pytest.fixture
def ends():
    if sys.platform == "win32":
        links = [children.Link(handle) for handle in children._pipe.open_pipe()]
    else:
        links = [children.Link(each, is_parent=True) for each in socket.socketpair()]
    yield links
    for link in links:
        link.close()


def test_silences_lose_nothing_of_a_read(ends):
    ours, theirs = ends
    pieces = [b"ef", b"cd", b"ab"]
    ours.set_patience(0.001)
    ours.on_silence = lambda: pieces and theirs.write(pieces.pop())
    assert ours.read(5) + ours.read(1) == b"abcdef"


def test_silences_lose_nothing_of_a_write(ends):
    ours, theirs = ends
    data, reads = os.urandom(1 << 20) * 20, []
    with ThreadPoolExecutor(1) as pool:
        ours.set_patience(0.001)
        ours.on_silence = lambda: reads or reads.append(pool.submit(theirs.read, len(data)))
        ours.write(data)
        assert reads[0].result(PATIENCE) == data


def test_a_wait_can_be_given_up(ends):
    ours, _ = ends
    ours.set_patience(0.001)
    ours.on_silence = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        ours.read(1)
    with pytest.raises(ZeroDivisionError):
        ours.write(bytes(20 << 20))


def test_last_words_are_read_before_the_end(ends):
    ours, theirs = ends
    theirs.write(b"last")
    theirs.close()
    assert ours.read(4) == b"last"
    with pytest.raises(EOFError):
        ours.read(1)
    with pytest.raises(EOFError):
        ours.write(b"anyone?")


class MacSocket(socket.socket):
    """Refuses what XNU does, with 100 bytes for 2 GiB."""

    is_full = True

    def send(self, data, flags):
        return self._check(data) or super().send(data, flags)

    def recv_into(self, room):
        return self._check(room) or super().recv_into(room)

    def sendmsg(self, *args):
        if self.is_full:
            self.is_full = False
            raise OSError(errno.EMSGSIZE, "no room for the descriptor")
        return super().sendmsg(*args)

    def _check(self, buffer):
        if len(buffer) > 100:
            raise OSError(errno.EINVAL, "too much at once")


@posix_only("needs AF_UNIX")
def test_what_a_mac_refuses_is_sliced_or_tried_again(monkeypatch):
    monkeypatch.setattr(children._socket, "_MAX_CALL_BYTES", 100)
    with contextlib.ExitStack() as closer, open(__file__) as file:
        sockets = [closer.enter_context(MacSocket(fileno=s.detach())) for s in socket.socketpair()]
        ours, theirs = (children.Link(each, is_parent=True) for each in sockets)
        ours.write(data := os.urandom(1001))
        ours.write_with(b"facts", file.fileno())
        assert theirs.read(1001) == data
        facts, descriptor = theirs.read_with(5, closer)
        assert facts == b"facts" and os.path.sameopenfile(descriptor, file.fileno())
