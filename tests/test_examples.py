"""The examples run as their readers would run them. Dask's uses a real cluster on loopback."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiocpu

from .example_runs import python, serving, wait_for_stats
from .support import PATIENCE, require, unavailable

TEXTS = [
    "A cat sits on the mat.",
    "",
    "Die Börse fällt",
    "a kitten on a rug " * 99,
    "A cat sits on the mat.",
]
TEXTS += [f"sentence number {i} " * (i % 5 + 1) for i in range(30)]

pytestmark = pytest.mark.timeout(600)


def require_model(example, *files):
    fetch = python(
        "-c",
        f"from huggingface_hub import hf_hub_download as fetch; import {example} as m\n"
        f"for name in {files}: fetch(m.REPOSITORY, name)",
    )
    if fetch.returncode:
        unavailable(f"cannot download the model: {fetch.stderr.splitlines()[-1]}")


@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("softmax", []),
        ("image_filter", []),
        ("numba_kernel", ["numba"]),
        ("layer_by_layer", ["numba", "huggingface_hub", "safetensors", "tokenizers"]),
        ("dask_workers", ["distributed"]),
    ],
)
def test_example(name, needs):
    require(*needs)
    if "huggingface_hub" in needs:
        require_model(name, "tokenizer.json", "model.safetensors")
    done = python(f"{name}.py")
    assert done.returncode == 0, done.stderr
    assert "matches" in done.stdout


def test_device_queues():
    require("pyopencl")
    done = python("device_queues.py", "--frames", "30")
    if "OpenCL has no device" in done.stderr:
        unavailable("needs an OpenCL driver, such as PoCL")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("30 frames through 3 queues")


@pytest.fixture(scope="module")
def direct():
    """The embeddings of TEXTS from the model alone, one at a time and so without padding."""
    require("fastapi", "httpx", "huggingface_hub", "onnxruntime", "tokenizers")
    require_model("embedding_model", "tokenizer.json", "onnx/model.onnx")
    done = python(
        "-c",
        "import json, sys, embedding_model; model = embedding_model.Model()\n"
        "print(json.dumps([model.embed([text])[0].tolist() for text in sys.argv[1:]]))",
        *TEXTS,
    )
    assert done.returncode == 0, done.stderr
    return np.array(json.loads(done.stdout))


@pytest.fixture(scope="module")
def server(direct):
    with serving("embedding_server.py", "--max-pending", "8") as client:
        yield client


def test_every_endpoint_matches_a_direct_call(server, direct):
    with ThreadPoolExecutor(6) as clients:
        single = list(
            clients.map(lambda text: server.post("/embed", json={"text": text}).json(), TEXTS)
        )
    bulk = server.post("/bulk", json={"texts": TEXTS}).json()
    streamed = list(map(json.loads, server.post("/stream", json={"texts": TEXTS}).iter_lines()))
    for answers in (single, bulk, streamed):
        np.testing.assert_allclose(answers, direct, atol=1e-4)
    assert direct[0] @ direct[3] > direct[0] @ direct[2]
    assert server.post("/bulk", json={"texts": []}).json() == []
    stats = server.get("/stats").json()
    (batcher,), queues = stats["batchers"], stats["queues"]
    assert batcher["items"] == 3 * len(TEXTS) - 1  # /bulk embeds the repeated text once.
    assert [bool(queues[name]["chunks"]) for name in ("high", "normal", "low")] == [
        True,
        False,
        True,
    ]


def test_bulk_jobs_far_over_max_pending_all_finish(server, direct):
    with ThreadPoolExecutor(6) as clients:
        replies = list(clients.map(lambda _: server.post("/bulk", json={"texts": TEXTS}), range(6)))
    for reply in replies:
        np.testing.assert_allclose(reply.json(), direct, atol=1e-4)


def test_a_burst_of_interactive_texts_only_delays_a_bulk_job(server):
    texts = [f"text {number}" for number in range(300)]
    with ThreadPoolExecutor(41) as clients:
        job = clients.submit(server.post, "/bulk", json={"texts": texts})
        wait_for_stats(server, lambda stats: stats["running"] or job.done())
        list(clients.map(lambda _: server.post("/embed", json={"text": TEXTS[3]}), range(40)))
    assert len(job.result().json()) == 300


def test_half_of_a_surrogate_pair_fails_no_batch(server):
    body, headers = r'{"texts": ["a", "cut \ud83d"]}', {"content-type": "application/json"}
    assert len(server.post("/bulk", content=body, headers=headers).json()) == 2


def test_a_lone_request_has_all_the_cores_of_its_mode(server):
    cores = aiocpu.plan(aiocpu.Topology.read(), "high").threads
    deadline, granted = time.monotonic() + PATIENCE, set()
    with ThreadPoolExecutor(1) as client:
        while not granted:  # until a look at the stats happens to meet the running request
            assert time.monotonic() < deadline
            reply = client.submit(server.post, "/embed", json={"text": TEXTS[3]})
            while not reply.done():
                workers = server.get("/stats").json()["workers"]
                granted |= {worker["native_threads"] for worker in workers} & {cores}
    assert granted == {cores}


def test_overload_is_refused_with_503(server):
    with ThreadPoolExecutor(100) as clients:
        replies = list(
            clients.map(lambda _: server.post("/embed", json={"text": TEXTS[3]}), range(100))
        )
    assert {reply.status_code for reply in replies} == {200, 503}
    assert all("retry-after" in reply.headers for reply in replies if reply.status_code == 503)


@pytest.mark.parametrize("path", ["/bulk", "/stream"])
def test_work_stops_when_the_client_leaves(server, path):
    def texts_done(stats):
        return sum(worker["items"] for worker in stats["workers"])

    before = texts_done(wait_for_stats(server, lambda stats: not stats["running"]))
    body = json.dumps({"texts": [f"{i} {TEXTS[3]}"[:400] for i in range(8000)]}).encode()
    head = f"POST {path} HTTP/1.0\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.base_url.port)) as connection:
        connection.sendall(head.encode() + body)
        wait_for_stats(server, lambda stats: stats["running"])
    after = wait_for_stats(server, lambda stats: not stats["running"])
    assert texts_done(after) - before < 4000  # of 8,000
