"""The token server on loopback, beside a direct call of transformers' `generate`."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from .example_runs import python, serving, wait_for_stats
from .support import require, unavailable

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The best way to learn is", "Die Börse fällt, 日本語の", "One\n\ntwo\n\n"]
DIRECT = """
import json, sys, transformers
name, *prompts = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name)
for prompt in prompts:
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    print(json.dumps(tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], True)))
"""

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def direct():
    require("fastapi", "httpx", "torch", "transformers")
    if (done := python("-c", DIRECT, MODEL, *PROMPTS)).returncode:
        unavailable(f"cannot run the model: {done.stderr.splitlines()[-1]}")
    return list(map(json.loads, done.stdout.splitlines()))


@pytest.fixture(scope="module")
def server(direct):
    with serving("token_server.py", "--model", MODEL, "--max-streams", "4") as client:
        yield client


def long_chat(server):
    return server.stream("POST", "/chat", json={"prompt": PROMPTS[0], "max_tokens": 1000})


def steps(stats, queue="high"):
    return stats["queues"][queue]["chunks"]


def test_chats_and_bulk_jobs_match_a_direct_call(server, direct):
    def chat(prompt):
        reply = server.post("/chat", json={"prompt": prompt, "max_tokens": 12})
        assert reply.headers["content-type"].startswith("text/event-stream")
        *events, last, rest = reply.text.split("\n\n")
        assert (len(events), last, rest) == (13, "data: [DONE]", "")
        return "".join(json.loads(event.removeprefix("data: ")) for event in events)

    with ThreadPoolExecutor(3) as clients:
        assert list(clients.map(chat, PROMPTS)) == direct
    assert server.post("/bulk", json={"prompts": PROMPTS, "max_tokens": 12}).json() == direct
    stats = server.get("/stats").json()
    assert [bool(steps(stats, name)) for name in ("high", "normal", "low")] == [True, False, True]


def test_a_client_that_leaves_stops_its_generation_within_a_token(server):
    with long_chat(server) as reply:
        next(lines := reply.iter_lines())
        assert server.get("/stats").json()["streams"] == 1
    lines.close()
    on_leaving = steps(server.get("/stats").json())
    assert steps(wait_for_stats(server, lambda stats: not stats["streams"])) <= on_leaving + 1


def test_past_the_limit_a_chat_is_refused_before_its_first_token(server):
    with contextlib.ExitStack() as stack:
        replies = [stack.enter_context(long_chat(server)) for _ in range(5)]
        assert [reply.status_code for reply in replies] == [200] * 4 + [503]
    wait_for_stats(server, lambda stats: not stats["streams"])


def test_bulk_jobs_leave_room_for_a_chat(server):
    job = {"prompts": PROMPTS[:2], "max_tokens": 12}
    with ThreadPoolExecutor(3) as clients:
        jobs = [clients.submit(server.post, "/bulk", json=job) for _ in range(3)]
        wait_for_stats(server, lambda stats: stats["streams"])
        chat = server.post("/chat", json={"prompt": "Hello", "max_tokens": 1})
    assert {chat.status_code, *(job.result().status_code for job in jobs)} == {200}


def test_a_prompt_that_is_too_long_is_refused(server):
    reply = server.post("/chat", json={"prompt": "word " * 2000})
    assert (reply.status_code, "Shorten the prompt" in reply.text) == (422, True)
