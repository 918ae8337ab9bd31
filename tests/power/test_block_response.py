import asyncio
import contextlib
import itertools

import pytest

import aiocpu
from aiocpu.asgi import PowerMiddleware

from ..support import turns, until
from .test_asgi import BODY, Peer, serving

BackgroundTask = pytest.importorskip("starlette.background").BackgroundTask


def app_of(respond, runtime, is_watched):
    async def app(scope, receive, send):
        await respond()(scope, receive, send)

    return wrapped(app, runtime, is_watched)


def wrapped(app, runtime, is_watched):
    if is_watched is None:
        return app
    return PowerMiddleware(app, runtime, cancel_on_disconnect=is_watched)


either_way = pytest.mark.parametrize("is_watched", [None, False, True])


@either_way
@pytest.mark.parametrize("kind", ["stream", "pipeline", "generator"])
async def test_it_sends_each_item_and_then_the_last_piece(runtime, kind, is_watched):
    async def generator():
        for number in range(3):
            yield number

    def respond():
        block = {
            "stream": lambda: runtime.stream(range, 3),
            "pipeline": lambda: runtime.pipeline(range(3)).map(abs),
            "generator": generator,
        }[kind]()
        return aiocpu.asgi.BlockResponse(
            block, "{}é".format, "text/plain", "end", background=BackgroundTask(ended.append, 1)
        )

    ended = []
    async with serving(app_of(respond, runtime, is_watched)) as request:
        reader, _ = await request("/", b"an unread body")
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert b" 200 " in head and b"text/plain" in head and b"content-length" not in head
    assert (body.decode(), ended) == ("0é1é2éend", [1])


@either_way
@pytest.mark.parametrize("has_begun", [False, True])
@pytest.mark.parametrize("body", [b"", b"{}"])
async def test_a_client_that_leaves_ends_the_block(runtime, is_watched, has_begun, body):
    async def quiet():
        try:
            async with runtime.stream(itertools.count) as numbers:
                log.append("entered")
                if has_begun:
                    yield f"{await anext(numbers)}\n"
                await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            log.append("left")

    log, app = [], app_of(lambda: aiocpu.asgi.BlockResponse(quiet()), runtime, is_watched)
    async with serving(app) as request:
        reader, writer = await request("/", body)
        await (reader.readuntil(b"\r\n\r\n0\n") if has_begun else until(lambda: log))
        writer.close()
    assert (log, runtime.stats().streams) == (["entered", "left"], 0)


@either_way
async def test_a_client_that_expected_100_continue_is_watched_too(runtime, is_watched):
    def respond():
        return aiocpu.asgi.BlockResponse(runtime.stream(itertools.count), str)

    async with serving(app_of(respond, runtime, is_watched)) as request:
        reader, writer = await request()
        writer.write(b"POST / HTTP/1.1\r\nHost: t\r\nExpect: 100-continue\r\n")
        writer.write(b"Content-Length: 2\r\n\r\n")
        assert b" 200 " in await reader.readline()
    assert runtime.stats().streams == 0


@pytest.mark.parametrize("is_watched", [False, True])
async def test_a_refused_stream_is_answered_with_503(pair, is_watched):
    def respond():
        return aiocpu.asgi.BlockResponse(runtime.stream(itertools.count), str)

    async with (
        aiocpu.Runtime(topology=pair, max_streams=1) as runtime,
        runtime.stream(itertools.count),
        serving(app_of(respond, runtime, is_watched)) as request,
    ):
        reader, _ = await request("/")
        assert b" 503 " in await reader.readline()


@pytest.mark.parametrize("good", [0, 2])
async def test_an_error_is_raised_and_the_response_is_not_completed(runtime, good):
    def fail_later():
        yield from ["a"] * good
        raise KeyError

    peer = Peer()
    with pytest.raises(KeyError):
        await peer.call(aiocpu.asgi.BlockResponse(runtime.stream(fail_later), last="end"))
    assert [each["body"] for each in peer.sent if each["type"] == BODY] == [b"a"] * good
    assert bool(peer.sent) == bool(good)


async def test_a_failed_send_leaves_the_block(runtime):
    async def send(message):
        if message["type"] == BODY:
            raise OSError

    response = aiocpu.asgi.BlockResponse(runtime.stream(itertools.count), str)
    with pytest.raises(OSError):
        await response(Peer().scope, asyncio.Queue().get, send)
    assert runtime.stats().streams == 0


@either_way
async def test_the_blocks_own_reading_of_the_body_loses_nothing_unnoticed(runtime, is_watched):
    async def app(scope, receive, send):
        async def echo():
            while True:
                await turns()
                yield (message := await receive())["body"]
                if not message["more_body"]:
                    return

        await aiocpu.asgi.BlockResponse(echo())(scope, receive, send)

    peer = Peer(method="POST", headers=[(b"transfer-encoding", b"chunked")])
    for piece in (b"a", b"b", b"c"):
        peer.incoming.put_nowait({"type": "http.request", "body": piece, "more_body": piece < b"c"})
    refusal = pytest.raises(RuntimeError, match="PowerMiddleware")
    with refusal if is_watched is None else contextlib.nullcontext():
        await peer.call(wrapped(app, runtime, is_watched))
        assert b"".join(each.get("body", b"") for each in peer.sent) == b"abc"


async def test_what_cannot_be_sent_is_named_with_its_cure(runtime):
    with pytest.raises(TypeError, match="async with"):
        aiocpu.asgi.BlockResponse([b"a"])
    with pytest.raises(TypeError, match="encode="):
        await Peer().call(aiocpu.asgi.BlockResponse(runtime.stream(range, 3)))
