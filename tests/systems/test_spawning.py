"""Children start without a fork, whose C handlers would stop a running OpenBLAS."""

import os

import pytest

from ..support import posix_only, run_script

pytestmark = posix_only


def test_neither_a_companion_nor_the_tracker_is_forked():
    run_script("""
        import _posixsubprocess, os, subprocess, aiocpu
        from multiprocessing import util

        _posixsubprocess.fork_exec = subprocess._fork_exec = None
        before = util.spawnv_passfds
        with aiocpu.Runtime() as runtime:
            assert runtime.blocking.run(os.getpgrp, isolate=True) != os.getpgrp()
        assert util.spawnv_passfds is before
    """)


def test_a_companion_starts_where_there_is_only_fork():
    run_script("""
        import os, posix, aiocpu
        del posix.posix_spawnp
        with aiocpu.Runtime() as runtime:
            assert runtime.blocking.run(os.getpgrp, isolate=True) != os.getpgrp()
    """)


@pytest.mark.parametrize("can_list", [True, False])
async def test_a_companion_keeps_no_inheritable_descriptor_open(solo, monkeypatch, can_list):
    if not can_list:
        listdir = os.listdir
        monkeypatch.setattr(os, "listdir", lambda path: [] if path == "/dev/fd" else listdir(path))
    readable, writable = os.pipe()
    os.set_inheritable(writable, True)
    os.set_blocking(readable, False)
    with open(readable, "rb", buffering=0) as pipe:
        with open(writable, "wb"):
            await solo.run(int, isolate=True)
        assert pipe.read(1) == b""  # It would be None while anyone could still write.
