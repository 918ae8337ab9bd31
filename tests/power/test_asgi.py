import asyncio
import contextlib
import contextvars
import functools
import logging
import socket

import anyio
import pytest

import aiocpu
from aiocpu.asgi import PowerMiddleware

from ..support import PATIENCE, cancelled, cpu, require, started, turns, until

uvicorn = pytest.importorskip("uvicorn")

START, BODY = "http.response.start", "http.response.body"


@pytest.fixture(autouse=True)
def _no_errors_are_logged(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@pytest.fixture
def fastapi():
    require("fastapi")
    import fastapi

    return fastapi


def post(path, body=b"", version="1.1"):
    head = f"POST {path} HTTP/{version}\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


@contextlib.asynccontextmanager
async def serving(app):
    """Run uvicorn on loopback, and yield a function that opens a request."""
    config = uvicorn.Config(app, lifespan="off", log_config=None, ws="none", interface="asgi3")
    config.load()
    # Server.serve would add a fifth of a second of sleep to each test.
    state, writers = uvicorn.server.ServerState(), []
    listener = socket.create_server(("127.0.0.1", 0))
    server = await asyncio.get_running_loop().create_server(
        lambda: config.http_protocol_class(config, state, {}), sock=listener
    )
    address = server.sockets[0].getsockname()

    async def request(path=None, body=b""):
        reader, writer = await asyncio.open_connection(*address)
        writers.append(writer)
        if path is not None:
            writer.write(post(path, body, "1.0"))
        return reader, writer

    try:
        yield request
    finally:
        for writer in writers:
            writer.close()
        server.close()
        await until(lambda: not state.tasks and not state.connections)


class Peer:
    """A stand-in server, for what uvicorn lacks and for exact orders of events."""

    def __init__(self, **scope):
        self.scope = {"type": "http", "method": "GET", "headers": [], **scope}
        self.incoming, self.sent = asyncio.Queue(), []

    async def send(self, message):
        self.sent.append(message)

    async def call(self, app):
        await app(self.scope, self.incoming.get, self.send)
        assert asyncio.current_task().cancelling() == 0

    async def leave(self):
        self.incoming.put_nowait({"type": "http.disconnect"})
        await turns()


def start(status=200, length=None, **more):
    headers = [] if length is None else [(b"content-length", b"%d" % length)]
    return {"type": START, "status": status, "headers": headers, **more}


def piece(body=b"", more=False):
    return {"type": BODY, "body": body, "more_body": more}


def add_relays(app, count, errors=None):
    """Each runs the rest of the app in another task."""

    async def relay(request, call_next):
        try:
            return await call_next(request)
        except Exception as error:
            if errors is not None:
                errors.append(error)
            raise

    for _ in range(count):
        app.middleware("http")(relay)


@contextlib.asynccontextmanager
async def connection(log):
    log.append("acquired")
    try:
        yield
    finally:
        await turns()
        log.append("released")


async def forever():
    await asyncio.Event().wait()


async def overload():
    raise aiocpu.Overloaded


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


# Modes and the connection


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize("first", ["/chosen", "/entered"])
@pytest.mark.parametrize("cancel", [False, True])
async def test_a_mode_ends_with_its_request(runtime, pipelined, first, cancel):
    seen = []

    async def app(scope, receive, send):
        with runtime.power("low") if scope["path"] == "/entered" else contextlib.nullcontext():
            seen.append(runtime.plan.requested)
            while (await receive())["more_body"]:
                pass
            await respond(send)

    def choose(scope):
        return "low" if scope["path"] == "/chosen" else None

    async with serving(PowerMiddleware(app, runtime, choose, cancel_on_disconnect=cancel)) as open_:
        reader, writer = await open_()
        if pipelined:
            writer.write(post(first) + post("/"))
        else:
            writer.write(post(first, bytes(500_000)))  # Enough for the server to pause reading.
            await reader.readuntil(b"0\r\n\r\n")
            writer.write(post("/"))
        await until(lambda: len(seen) == 2)
    assert seen == ["low", "full"]


async def test_outer_middleware_keeps_its_mode_and_shares_other_variables(runtime):
    request_id, status, seen = contextvars.ContextVar("id"), contextvars.ContextVar("status"), []

    async def app(scope, receive, send):
        request_id.set(7)
        seen.append(runtime.plan.requested)
        await respond(send)

    async def send(message):
        if message["type"] == START:
            status.set((request_id.get(), message["status"]))
        seen.append((runtime.plan.requested, *status.get()))

    inner = PowerMiddleware(app, runtime, lambda scope: None)
    await PowerMiddleware(inner, runtime, lambda scope: "low")({"type": "http"}, None, send)
    assert seen == ["low", ("full", 7, 200), ("full", 7, 200)]
    assert status.get() == (7, 200)


# Overload


@pytest.mark.parametrize("relays", [0, 2])
@pytest.mark.parametrize("placement", ["added", "wrapped", "mounted", "wrapped and mounted"])
async def test_a_frameworks_last_resort_gives_way_to_503(runtime, fastapi, placement, relays):
    app = fastapi.FastAPI()
    app.post("/")(overload)
    if "mounted" in placement:
        app, inner = fastapi.FastAPI(), app
        app.mount("/", inner)
    add_relays(app, relays)
    if "wrapped" in placement:
        app = PowerMiddleware(app, runtime, cancel_on_disconnect=True)
    else:
        app.add_middleware(PowerMiddleware, runtime=runtime)
    async with serving(app) as request:
        refusal = await fetch(request, "/")
    assert " 503 " in refusal
    assert "retry-after: 1\r\n" in refusal


@pytest.mark.parametrize("relays", [0, 1])
@pytest.mark.parametrize("path", ["/plain", "/handled", "/streamed"])
async def test_an_apps_own_500_does_not_wait_for_the_app(runtime, fastapi, path, relays):
    app, arrived = fastapi.FastAPI(), asyncio.Event()

    async def chunks():
        yield b"mine"
        await arrived.wait()

    async def plain():
        later = fastapi.BackgroundTasks()
        later.add_task(arrived.wait)
        return fastapi.Response("mine", 500, background=later)

    @app.exception_handler(aiocpu.Overloaded)
    async def handle(request, error):
        return await plain()

    @app.post("/streamed")
    async def streamed():
        return fastapi.responses.StreamingResponse(chunks(), 500, {"content-length": "4"})

    app.post("/plain")(plain)
    app.post("/handled")(overload)
    add_relays(app, relays)
    async with serving(PowerMiddleware(app, runtime)) as request:
        reader, _ = await request(path)
        assert b" 500 " in await reader.readuntil(b"mine")
        arrived.set()


@pytest.mark.parametrize("handling", [False, True])
@pytest.mark.parametrize("body", [piece(b"mine"), piece(b"mi", more=True)])
async def test_a_later_overload_leaves_an_apps_own_500_alone(runtime, handling, body):
    async def app(scope, receive, send):
        try:
            await (overload() if handling else turns(0))
        except aiocpu.Overloaded:
            await send(start(500, 4))
        else:
            await send(start(500, 4))
        await send(body)
        await overload()

    peer = Peer()
    with pytest.raises(aiocpu.Overloaded):
        await peer.call(PowerMiddleware(app, runtime))
    assert peer.sent == [start(500, 4), body]


@pytest.mark.parametrize("kind", ["early_hint", "push", "debug"])
@pytest.mark.parametrize("method", ["GET", "HEAD"])
async def test_informational_messages_do_not_begin_a_response(runtime, kind, method):
    async def app(scope, receive, send):
        await send({"type": f"http.response.{kind}"})
        await overload()

    peer = Peer(method=method)
    await peer.call(PowerMiddleware(app, runtime))
    _, head, body = peer.sent
    assert (head["status"], bool(body["body"])) == (503, method == "GET")


async def test_a_group_with_another_error_is_no_overload(runtime):
    async def app(scope, receive, send):
        raise ExceptionGroup("", [aiocpu.Overloaded(), ExceptionGroup("", [KeyError()])])

    with pytest.raises(ExceptionGroup):
        await Peer().call(PowerMiddleware(app, runtime))


async def test_a_websocket_is_refused_until_it_is_accepted(runtime):
    async def app(scope, receive, send):
        if "accept" in scope:
            await send({"type": "websocket.accept"})
        await overload()

    middleware = PowerMiddleware(app, runtime)
    denied = Peer(type="websocket", extensions={"websocket.http.response": {}})
    closed, accepted = Peer(type="websocket"), Peer(type="websocket", accept=True)
    await denied.call(middleware)
    await closed.call(middleware)
    with pytest.raises(aiocpu.Overloaded):
        await accepted.call(middleware)
    assert [message["type"] for message in denied.sent] == [f"websocket.{t}" for t in (START, BODY)]
    assert denied.sent[0]["status"] == 503
    assert closed.sent == [{"type": "websocket.close", "code": 1013}]
    assert accepted.sent == [{"type": "websocket.accept"}]


# Disconnects


@pytest.mark.parametrize("relays", [(0, 0), (1, 0), (0, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("doing", ["waiting", "reading", "supervising"])
async def test_clean_up_runs_and_nothing_is_logged(runtime, fastapi, relays, doing):
    app, log, errors = fastapi.FastAPI(), [], []

    async def dependency():
        async with connection(log):
            yield

    @app.post("/", dependencies=[fastapi.Depends(dependency)])
    async def handle(request: fastapi.Request):
        async with contextlib.AsyncExitStack() as stack:
            if doing == "supervising":
                (await stack.enter_async_context(anyio.create_task_group())).start_soon(forever)
            async with connection(log):
                await (request.body() if doing == "reading" else forever())

    outside, inside = relays
    add_relays(app, inside, errors if inside == 1 else None)
    app.add_middleware(PowerMiddleware, runtime=runtime, cancel_on_disconnect=True)
    add_relays(app, outside, errors)
    async with serving(app) as request:
        _, writer = await request()
        writer.write(post("/", b"unfinished")[:-1])
        await until(lambda: len(log) == 2)
    assert (log, errors) == (["acquired"] * 2 + ["released"] * 2, [])


@pytest.mark.parametrize("relays", [(1, 0), (0, 2)], ids=str)
@pytest.mark.parametrize("path", ["/read", "/stream"])
async def test_the_client_may_leave_at_any_turn(runtime, fastapi, relays, path):
    app, log = fastapi.FastAPI(), []

    async def chunks():
        yield await forever()

    @app.get("/read")
    async def read(request: fastapi.Request):
        async with connection(log):
            await request.body()

    @app.get("/stream")
    async def stream():
        return fastapi.responses.StreamingResponse(chunks())

    outside, inside = relays
    add_relays(app, inside)
    app.add_middleware(PowerMiddleware, runtime=runtime, cancel_on_disconnect=True)
    add_relays(app, outside)
    for turn in range(10):
        peer = Peer(path=path, query_string=b"")
        call = asyncio.create_task(peer.call(app))
        await turns(turn)
        await peer.leave()
        await call
        assert log.count("acquired") == log.count("released")


async def test_a_start_that_is_cancelled_on_its_way_is_replaced(runtime):
    peer = Peer()

    async def slow_send(message):
        await (forever() if message.get("status") == 200 else Peer.send(peer, message))

    peer.send = slow_send
    app = PowerMiddleware(lambda _, __, send: respond(send), runtime, cancel_on_disconnect=True)
    call = await started(peer.call(app))
    await peer.leave()
    await call
    assert [message.get("status") for message in peer.sent] == [499, None]


@pytest.mark.parametrize("then", [forever, turns])
async def test_a_call_in_a_thread_ends_first_and_so_does_its_clean_up(runtime, gate, then):
    log = []

    async def app(scope, receive, send):
        async with connection(log):
            try:
                await anyio.to_thread.run_sync(gate)
            finally:
                await turns()
                log.append(len(gate.passed))
        await then()
        log.append("carried on")

    peer = Peer()
    call = await started(peer.call(PowerMiddleware(app, runtime, cancel_on_disconnect=True)))
    await gate.reached()
    await peer.leave()
    gate.open()
    await call
    assert log == ["acquired", 1, "released"]
    assert peer.sent[0]["status"] == 499


async def more(log):
    """One batch of many."""
    await turns(1)
    log.append("batch")
    return log.count("batch") < 50


async def while_true(pause, log):
    await pause()
    while True:
        if not await more(log):
            break


async def while_await(pause, log):
    await pause()
    while await more(log):
        pass


async def for_range(pause, log):
    await pause()
    for _ in range(50):
        await more(log)


async def async_for(pause, log):
    async def batches():
        await pause()
        while await more(log):
            yield

    async for _ in batches():
        pass


async def comprehension(pause, log):
    await pause()
    return [await more(log) for _ in range(50)]


async def entering(pause, log):
    @contextlib.asynccontextmanager
    async def slow_to_enter():
        yield await more(log)

    await pause()
    async with slow_to_enter():
        pass


def raw(work, log):
    async def app(a, b, c):
        async with connection(log):
            await work()

    return app


def in_a_group(app):
    async def relay(*arguments):
        async with anyio.create_task_group() as group:
            group.start_soon(functools.partial(app, *arguments))
        pytest.fail("the middleware carried on")

    return relay


def behind_call_next(app):
    require("starlette")
    from starlette.middleware.base import BaseHTTPMiddleware

    return BaseHTTPMiddleware(app, lambda request, call_next: call_next(request))


def with_a_helper(work, log):
    """The helper's parameters are an app's, but the app is the task that has started it."""

    async def helper(scope, receive, send):
        await forever()

    async def app(*arguments):
        async with anyio.create_task_group() as group:
            group.start_soon(helper, *arguments)
            await raw(work, log)(*arguments)

    return app


def on_starlette(work, log):
    require("starlette")
    from starlette.applications import Starlette
    from starlette.routing import Route

    async def handle(_):
        async with connection(log):
            await work()

    return Starlette(routes=[Route("/", handle, methods=["GET", "POST"])])


def on_fastapi(work, log):
    require("fastapi")
    import fastapi

    async def dependency():
        async with connection(log):
            yield

    app = fastapi.FastAPI()

    @app.api_route("/", methods=["GET", "POST"], dependencies=[fastapi.Depends(dependency)])
    async def handle():
        await work()

    return app


APPS = {
    "raw": raw,
    "lambda": lambda work, log: lambda *arguments: raw(work, log)(*arguments),
    "with a helper": with_a_helper,
    "raw in a group": lambda *parts: in_a_group(raw(*parts)),
    "raw behind call_next": lambda *parts: behind_call_next(raw(*parts)),
    "starlette": on_starlette,
    "fastapi": on_fastapi,
    "fastapi behind three": lambda *parts: behind_call_next(
        in_a_group(behind_call_next(on_fastapi(*parts)))
    ),
}
LOOPS = [while_true, while_await, for_range, async_for, comprehension, entering]


def in_thread(gate):
    return anyio.to_thread.run_sync(gate)


async def in_shield(gate):
    with anyio.CancelScope(shield=True):
        await asyncio.to_thread(gate)
        await turns()


async def leave_at(gate, app, runtime):
    """The client leaves while the app is at the gate."""
    peer = Peer(path="/", query_string=b"")
    call = await started(peer.call(PowerMiddleware(app, runtime, cancel_on_disconnect=True)))
    await gate.reached()
    await peer.leave()
    assert not call.done()
    gate.open()
    await call
    assert peer.sent[0]["status"] == 499


@pytest.mark.parametrize("pause", [in_thread, in_shield])
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("make", ["raw", "fastapi behind three"])
async def test_no_batch_runs_however_the_loop_is_spelled(runtime, gate, make, loop, pause):
    log = []
    await leave_at(gate, APPS[make](lambda: loop(lambda: pause(gate), log), log), runtime)
    assert log == ["acquired", "released"]


@pytest.mark.parametrize("pause", [in_thread, aiocpu.Runtime.run])
@pytest.mark.parametrize("make", APPS)
async def test_clean_up_is_whole_however_the_app_is_spelled(runtime, gate, make, pause):
    async def work():
        try:
            await (in_thread(gate) if pause is in_thread else runtime.run(gate))
        finally:
            await turns()
            log.append(len(gate.passed))

    log = []
    await leave_at(gate, APPS[make](work, log), runtime)
    assert log == ["acquired", 1, "released"]


@pytest.mark.parametrize("make", APPS)
async def test_a_real_client_stops_a_loop_and_leaves_its_clean_up(runtime, gate, make):
    async def noting(scope, receive, send):
        async def noted():
            seen.append((message := await receive())["type"])
            return message

        await middleware(scope, noted, send)

    log, seen = [], []
    app = APPS[make](lambda: while_await(lambda: in_thread(gate), log), log)
    middleware = PowerMiddleware(app, runtime, cancel_on_disconnect=True)
    async with serving(noting) as request:
        _, writer = await request("/")
        await gate.reached()
        writer.close()
        await until(lambda: "http.disconnect" in seen)
        gate.open()
    assert log == ["acquired", "released"]


@pytest.mark.parametrize("abandons", [False, True])
async def test_a_shield_outlasts_the_thread_calls_in_it(runtime, gate, abandons):
    limiter, log = anyio.CapacityLimiter(1), []

    async def app(*_):
        async with anyio.create_task_group() as group:
            group.start_soon(functools.partial(anyio.to_thread.run_sync, gate, limiter=limiter))
            await until(lambda: limiter.borrowed_tokens)
            with anyio.CancelScope(shield=True):
                is_shielded.set()
                for _ in range(2):  # The first has to queue for its thread.
                    await anyio.to_thread.run_sync(int, limiter=limiter, abandon_on_cancel=abandons)
                log.append("finished")
            await forever()

    is_shielded, peer = asyncio.Event(), Peer()
    call = await started(peer.call(PowerMiddleware(app, runtime, cancel_on_disconnect=True)))
    await is_shielded.wait()
    await peer.leave()
    gate.open()
    await call
    assert log == ["finished"]


@pytest.mark.parametrize("relays", [0, 2])
@pytest.mark.parametrize("where", ["dependency", "handler"])
async def test_def_dependencies_are_left_after_def_handlers(runtime, fastapi, gate, where, relays):
    app, log = fastapi.FastAPI(), []

    def dependency():
        if where == "dependency":
            gate()
        try:
            yield
        except asyncio.CancelledError:  # A generator that was only dropped gets GeneratorExit.
            log.append(len(gate.passed))
            raise

    @app.get("/", dependencies=[fastapi.Depends(dependency)])
    def handle():
        gate()

    add_relays(app, relays)
    await leave_at(gate, app, runtime)
    assert log == [1]


@pytest.mark.parametrize("relays", [0, 2])
async def test_background_tasks_outlast_the_client(runtime, fastapi, gate, relays):
    app, log, peer = fastapi.FastAPI(), [], Peer(path="/", query_string=b"")

    @app.get("/")
    async def handle(later: fastapi.BackgroundTasks):
        later.add_task(gate)
        later.add_task(more, log)

    add_relays(app, relays)
    call = await started(peer.call(PowerMiddleware(app, runtime, cancel_on_disconnect=True)))
    await gate.reached()
    await until(lambda: len(peer.sent) > 1)
    await peer.leave()
    gate.open()
    await call
    assert log == ["batch"]


@pytest.mark.parametrize("make", ["raw", "raw behind call_next"])
async def test_a_cancellation_finds_the_gap_between_two_shields(runtime, gate, make):
    async def work():
        await in_shield(gate)
        for _ in range(50):
            with anyio.CancelScope(shield=True):
                await more(log)
            await asyncio.sleep(0)

    log = []
    await leave_at(gate, APPS[make](work, log), runtime)
    assert log == ["acquired", "batch", "released"]


async def test_a_cancellation_that_was_put_off_comes_before_the_news(runtime, gate):
    async def app(scope, receive, send):
        await in_shield(gate)
        pytest.fail(f"it got {await receive()}")

    await leave_at(gate, app, runtime)


@pytest.mark.parametrize("how", ["task", "timeout", "scope"])
@pytest.mark.parametrize("order", ["client first", "together", "client last"])
async def test_outer_cancellation_gets_through(runtime, how, order):
    peer, limits, log = Peer(), {}, []

    async def app(scope, receive, send):
        try:
            await forever()
        finally:
            await (forever() if order == "client first" else turns(60))
            log.append("cleaned up")

    async def limited():
        with anyio.CancelScope() as limits["scope"], contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as limits["timeout"]:
                await peer.call(PowerMiddleware(app, runtime, cancel_on_disconnect=True))
                pytest.fail("the cancellation was swallowed")
        assert asyncio.current_task().cancelling() == 0

    call = limits["task"] = await started(limited())
    await turns()
    if order == "client first":
        await peer.leave()
    elif order == "together":
        peer.incoming.put_nowait({"type": "http.disconnect"})
    limits[how].reschedule(0) if how == "timeout" else limits[how].cancel()
    if order == "client last":
        await turns(3)
        await peer.leave()
    await (cancelled(call) if how == "task" else call)
    if order == "client last" and how != "scope":
        assert log == ["cleaned up"]


@pytest.mark.parametrize(
    ("messages", "complete"),
    [
        ([{"type": "http.response.early_hint"}], False),
        ([{"type": "http.response.debug"}, start()], False),
        ([start(), {"type": "http.response.push"}], False),
        ([start(), {"type": "http.response.pathsend"}], True),
        ([start(), {"type": "http.response.zerocopysend", "more_body": True}], False),
        ([start(), {"type": "http.response.zerocopysend"}], True),
        ([start(trailers=True), piece()], False),
        ([start(trailers=True), piece(), {"type": "http.response.trailers"}], True),
        (
            [start(trailers=True), piece(), {"type": "http.response.trailers", "more_trailers": 1}],
            False,
        ),
        ([start(length=2), piece(b"1", more=True)], False),
        ([start(length=2), piece(b"12", more=True)], True),
        ([start(204)], True),
    ],
)
async def test_only_an_incomplete_response_is_cancelled(runtime, messages, complete):
    peer, left, survived = Peer(), asyncio.Event(), []

    async def app(scope, receive, send):
        for message in messages:
            await send(message)
        survived.append(await left.wait())

    call = await started(peer.call(PowerMiddleware(app, runtime, cancel_on_disconnect=True)))
    await peer.leave()
    left.set()
    await call
    assert bool(survived) == complete


@pytest.mark.parametrize("ending", ["own", "refusal", "cancelled"])
async def test_a_server_may_raise_once_the_client_has_left(runtime, ending):
    peer, log = Peer(), []

    async def fail(message):
        peer.incoming.put_nowait({"type": "http.disconnect"})
        raise ConnectionResetError

    async def app(scope, receive, send):
        if ending != "own":
            await (overload() if ending == "refusal" else forever())
        with contextlib.suppress(OSError):
            async with connection(log):
                await send(start())

    peer.send = fail
    if ending == "cancelled":
        await peer.leave()
    await peer.call(PowerMiddleware(app, runtime, cancel_on_disconnect=True))
    assert log == (["acquired", "released"] if ending == "own" else [])


@pytest.mark.parametrize("wanted", [False, True])
async def test_only_the_app_invites_a_body(runtime, wanted):
    async def app(scope, receive, send):
        await turns()
        if wanted:
            await receive()
            await forever()
        await respond(send)

    async with serving(PowerMiddleware(app, runtime, cancel_on_disconnect=True)) as request:
        reader, writer = await request()
        writer.write(post("/", b"body")[:-6] + b"Expect: 100-Continue\r\n\r\n")
        assert (b" 100 " if wanted else b" 200 ") in await reader.readline()


@pytest.mark.parametrize(("size", "most"), [(0, 5000), (1 << 16, 17)])
async def test_reading_ahead_is_bounded(runtime, size, most):
    peer = Peer()
    for _ in range(most + 1):
        peer.incoming.put_nowait({"type": "http.request", "body": bytes(size), "more_body": True})
    await peer.call(PowerMiddleware(lambda *_: turns(), runtime, cancel_on_disconnect=True))
    assert 0 < peer.incoming.qsize() <= most


@pytest.mark.parametrize("kind", ["class", "generator"])
@pytest.mark.parametrize("body_waits", [False, True])
async def test_a_block_releases_what_it_has_acquired_in_a_thread(runtime, gate, kind, body_waits):
    class Resource:
        async def __aenter__(self):
            log.append(await anyio.to_thread.run_sync(gate, "acquired"))

        async def __aexit__(self, *_):
            await asyncio.sleep(0)
            await anyio.to_thread.run_sync(log.append, "released")

    @contextlib.asynccontextmanager
    async def resource():
        async with Resource():
            yield

    async def app(scope, receive, send):
        async with Resource() if kind == "class" else resource():
            if body_waits:
                await asyncio.sleep(PATIENCE)
        await asyncio.sleep(0)
        log.append("went on")

    log = []
    await leave_at(gate, app, runtime)
    assert log == ["acquired", "released"]
