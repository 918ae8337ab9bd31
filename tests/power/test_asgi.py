import asyncio
import contextlib
import socket

import pytest

import aiocpu
from aiocpu.asgi import PowerMiddleware

from ..support import cpu, started, until

uvicorn = pytest.importorskip("uvicorn")


@contextlib.asynccontextmanager
async def serving(app):
    """Run uvicorn on loopback, and yield a function that opens a request."""
    config = uvicorn.Config(app, lifespan="off", log_config=None, ws="none", interface="asgi3")
    server, writers = uvicorn.Server(config), []
    listener = socket.create_server(("127.0.0.1", 0))
    task = asyncio.create_task(server.serve([listener]))
    await until(lambda: server.started)

    async def request(path, body=b""):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writers.append(writer)
        writer.write(f"POST {path} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        return reader, writer

    try:
        yield request
    finally:
        for writer in writers:
            writer.close()
        server.should_exit = True
        await task


async def fetch(request, path, body=b""):
    reader, _ = await request(path, body)
    return (await reader.read()).decode()


async def respond(send, *parts):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    for part in parts:
        await send(
            {"type": "http.response.body", "body": str(await part).encode(), "more_body": True}
        )
    await send({"type": "http.response.body"})


@pytest.mark.parametrize("cancel_on_disconnect", [False, True])
async def test_the_mode_covers_a_streamed_body(duo, cancel_on_disconnect):
    async def mode():
        return f"<{duo.plan.requested} {await duo.run(cpu)}>"

    async def app(scope, receive, send):
        await respond(send, mode(), mode())

    def choose(scope):
        return scope["path"][1:] or None

    big, little = duo.topology.allowed
    middleware = PowerMiddleware(app, duo, choose, cancel_on_disconnect=cancel_on_disconnect)
    async with serving(middleware) as request:
        high, low = await asyncio.gather(fetch(request, "/high"), fetch(request, "/low"))
        assert (high.count(f"<high {big}>"), low.count(f"<low {little}>")) == (2, 2)
        assert (await fetch(request, "/")).count("<full") == 2


@pytest.mark.parametrize("grouped", [False, True])
async def test_overload_is_503_with_retry_after(pair, gate, grouped):
    async def app(scope, receive, send):
        if grouped:
            async with asyncio.TaskGroup() as group:
                group.create_task(runtime.run(int))
        await runtime.run(int)
        await respond(send)

    async with aiocpu.Runtime(topology=pair, max_pending=0) as runtime:
        busy = await started(runtime.broadcast(gate))
        async with serving(PowerMiddleware(app, runtime=runtime, retry_after=3)) as request:
            refusal = await fetch(request, "/")
            gate.open()
            await busy
            assert " 200 " in await fetch(request, "/")
    assert " 503 " in refusal
    assert "retry-after: 3\r\n" in refusal


@pytest.mark.parametrize("begun", [False, True])
async def test_other_errors_and_late_overloads_go_to_the_server(runtime, begun):
    async def app(scope, receive, send):
        if begun:
            await send({"type": "http.response.start", "status": 200})
        raise aiocpu.Overloaded if begun else KeyError

    sent = asyncio.Queue()
    with pytest.raises((aiocpu.Overloaded, KeyError)):
        await PowerMiddleware(app, runtime)({"type": "http"}, None, sent.put)
    assert sent.qsize() == begun


async def test_a_websocket_runs_in_the_chosen_mode(duo):
    seen = []

    async def app(scope, receive, send):
        seen.append(await duo.run(cpu))

    await PowerMiddleware(app, duo, lambda scope: "low")({"type": "websocket"}, None, None)
    assert seen == list(duo.topology.little)


async def test_lifespan_passes_through_before_the_runtime_starts():
    seen = []

    async def app(scope, receive, send):
        seen.append(scope["type"])

    await PowerMiddleware(app, aiocpu.Runtime(), lambda scope: scope["path"])(
        {"type": "lifespan"}, 0, 0
    )
    assert seen == ["lifespan"]


@pytest.mark.parametrize("body", [b"", b"unread" * 1000])
async def test_a_client_that_leaves_stops_its_work(solo, gate, body):
    workers, ended = [], []

    def work(i):
        workers.append(aiocpu.current_worker())
        gate(i)

    async def app(scope, receive, send):
        try:
            await solo.parallel_map(work, range(100))
        finally:
            ended.append(len(gate.passed))

    async with serving(PowerMiddleware(app, solo, cancel_on_disconnect=True)) as request:
        _, writer = await request("/", body)
        await gate.reached()
        writer.close()
        await until(lambda: workers[0].cancelled)
        gate.open()
        await until(lambda: ended)
    assert (ended, gate.arrived) == ([1], [0])


async def test_watching_eats_no_body_and_spares_work_after_the_response(runtime):
    body, after = bytes(range(256)) * 20_000, []

    async def app(scope, receive, send):
        await runtime.run(int)
        received, more = b"", True
        while more:
            message = await receive()
            received, more = received + message["body"], message["more_body"]
        await respond(send, runtime.run(body.__eq__, received))
        after.append((await receive())["type"])
        after.append(await runtime.run(str, "background"))

    async with serving(PowerMiddleware(app, runtime, cancel_on_disconnect=True)) as request:
        assert "True" in await fetch(request, "/", body)
        await until(lambda: len(after) == 2)
    assert after == ["http.disconnect", "background"]
