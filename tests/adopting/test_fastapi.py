"""An app is converted by changing one name, or its lifespan, and then answers as before."""

import asyncio
import concurrent.futures
import hashlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from ..support import PATIENCE, child, free_port, posix_only, require

WEIGHTS = np.arange(128 * 128.0).reshape(128, 128) % 7
SCRYPT = hashlib.scrypt(b"secret", salt=b"s", n=64, r=8, p=1).hex()
EXCHANGES = [
    ("GET", "/price/tea", 200, 350),
    ("GET", "/price/jam", 404, {"detail": "no jam for buyer"}),
    ("GET", "/total?count=4", 200, 1400),
    ("POST", "/password?text=secret", 200, SCRYPT),
    ("GET", "/score?scale=2", 200, (WEIGHTS @ WEIGHTS).sum() * 2),
    ("GET", "/sync", 200, 350),
]
HEADERS = {"x-user": "buyer"}


@pytest.fixture(scope="module", params=["asyncio", "aiocpu", "installed"])
def source(request, tmp_path_factory):
    """The app's file, as it is and converted."""
    require("fastapi", "httpx")
    text = Path(__file__).with_name("shop.py").read_text("utf-8")
    if request.param == "installed":
        text = text.replace("    yield\n", "    with aiocpu.install():\n        yield\n")
    else:
        text = text.replace("asyncio.to_thread", f"{request.param}.to_thread")
    path = tmp_path_factory.mktemp(request.param, numbered=False) / "shop.py"
    path.write_text(text.replace("import asyncio\n", "import asyncio, aiocpu\n"), "utf-8")
    return path


@pytest.fixture
def shop(source, default):
    spec = importlib.util.spec_from_file_location("shop", source)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def check(client, source):
    for method, path, status, answer in EXCHANGES:
        reply = client.request(method, path, headers=HEADERS)
        assert (reply.status_code, reply.json()) == (status, answer)
    process, thread = client.get("/where").json()
    assert thread.startswith("aiocpu") == (source.parent.name != "asyncio")
    is_installed = source.parent.name == "installed"
    assert client.get("/where-sync").json() == [is_installed] * 2
    return process


@pytest.mark.filterwarnings("ignore:Using `httpx` with")
async def test_two_test_clients_in_turn(shop, source):
    from fastapi.testclient import TestClient

    for _ in range(2):
        with TestClient(shop.app) as client:
            check(client, source)
    assert shop.audit == ["buyer"] * 2


async def test_a_loop_for_each_test(shop, new_loop):
    import httpx

    async def one_test(method, path):
        transport = httpx.ASGITransport(shop.app)
        client = httpx.AsyncClient(transport=transport, base_url="http://shop", headers=HEADERS)
        async with shop.lifespan(shop.app), client:
            return await client.request(method, path)

    def run_suite():
        for method, path, status, answer in EXCHANGES:
            with asyncio.Runner(loop_factory=new_loop) as runner:
                reply = runner.run(one_test(method, path))
            assert (reply.status_code, reply.json()) == (status, answer)

    await asyncio.to_thread(run_suite)


SERVERS = {
    "uvicorn": "uvicorn shop:app --workers 2 --host 127.0.0.1 --port {}",
    "gunicorn": "gunicorn shop:app --preload -w 2 -k uvicorn_worker.UvicornWorker -b 127.0.0.1:{}",
}


@posix_only
@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("source", ["aiocpu", "installed"], indirect=True)
def test_two_worker_processes(source, server, monkeypatch):
    import httpx

    def visit(_):
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
            client.timeout = PATIENCE
            return check(client, source)

    require(server, "uvicorn_worker")
    monkeypatch.setenv("HOME", str(source.parent))  # for gunicorn's control socket
    if server == "gunicorn":
        monkeypatch.setenv("SHOP_PRELOAD", "1")
    port, processes, log = free_port(), set(), ""
    command = [sys.executable, "-m", *SERVERS[server].format(port).split()]
    with child(
        command, cwd=source.parent, stdout=subprocess.DEVNULL, start_new_session=True
    ) as process:
        try:
            while log.count("startup complete") < 2:
                log += process.stderr.readline() or pytest.fail(log)
            deadline = time.monotonic() + PATIENCE
            with concurrent.futures.ThreadPoolExecutor(6) as clients:
                while len(processes) < 2:
                    assert time.monotonic() < deadline
                    processes.update(clients.map(visit, range(6)))
            process.terminate()
            log += process.communicate(timeout=PATIENCE)[1]
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert log.count("shutdown complete") == 2
    assert all("INFO" in line for line in log.splitlines()), log
