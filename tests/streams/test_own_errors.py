"""Callers who fail together each get an exception of their own."""

import asyncio
import dataclasses
import errno
import json
import traceback

import pytest

import aiocpu
from aiocpu._error_copies import copy_error


class Awkward(Exception):
    __slots__ = ("code",)

    def __init__(self, code, *, details):
        super().__init__(f"failed with {code}")
        self.code, self.details = code, details


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    reason: str


@pytest.mark.parametrize(
    "error",
    [
        KeyError("key"),
        OSError(errno.ENOENT, "absent", "file"),
        OSError("no number"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        json.JSONDecodeError("bad", "{", 1),
        SystemExit(3),
        Awkward(None, details={"a": 1}),
        Frozen("why"),
        ExceptionGroup("several", [Awkward(1, details=[]), KeyError()]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_copy_is_the_same_to_look_at(error):
    twin = copy_error(error)
    assert twin is not error
    assert (type(twin), str(twin), repr(twin)) == (type(error), str(error), repr(error))
    for name in ("errno", "filename", "reason", "pos", "code", "details"):
        assert getattr(twin, name, "none") == getattr(error, name, "none")
    assert not set(map(id, getattr(twin, "exceptions", ()))) & set(
        map(id, getattr(error, "exceptions", ()))
    )


async def report_of(call, user):
    try:
        try:
            raise KeyError(f"cache miss of {user}")
        except KeyError:
            await call()
    except Awkward as error:
        error.add_note(f"serving {user}")
        error.__cause__.add_note(f"serving {user}")
        error.details[user] = True
        await asyncio.sleep(0.01)
        return "".join(traceback.format_exception(error)) + f"{error.__context__}{error.details}"


def fail(*_):
    error = Awkward(1, details={})
    error.add_note("the model's own note")
    raise error from ValueError("the cause")


async def require_separate_reports(first, second):
    reports = await asyncio.gather(report_of(first, "user-1"), report_of(second, "user-2"))
    for report, other in zip(reports, ("user-2", "user-1"), strict=True):
        assert other not in report
        assert report.count("in report_of") == 1
        assert "in fail" in report and "own note" in report and "the cause" in report


@pytest.mark.parametrize("item_errors", [False, True])
async def test_the_callers_of_a_batch(solo, item_errors):
    def return_one_error(items):
        try:
            fail()
        except Awkward as error:
            return [error] * len(items)

    fn = return_one_error if item_errors else fail
    async with solo.batcher(fn, max_size=2, max_wait=None, item_errors=item_errors) as infer:
        await require_separate_reports(lambda: infer(1), lambda: infer(2))


async def test_those_who_await_a_kernels_chunks(solo):
    async with solo.schedule(fail, 2, chunk_size=1) as job:
        await require_separate_reports(lambda: job.chunks[0], lambda: job.chunks[1])


async def test_those_who_wait_for_a_start(default):
    aiocpu.set_default_runtime(aiocpu.Runtime(threads=1, initializer=fail))
    await require_separate_reports(*[lambda: aiocpu.to_thread(int)] * 2)
