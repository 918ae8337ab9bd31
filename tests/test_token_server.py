"""The token server on loopback, beside a direct call of transformers' `generate`."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from .example_runs import python, serving, wait_for_stats
from .support import require, unavailable

PROMPTS = [
    "The best way to learn is",
    "Die Börse fällt, 日本語の",
    "One\n\ntwo\n\n",
    "Count on: " + ", ".join(map(str, range(90))),  # It takes several steps to read.
]
LENGTHS = [16, 5, 12, 8]
DIRECT = """
import json, sys, transformers
name, lengths, *prompts = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
for prompt, length in zip(prompts, json.loads(lengths)):
    inputs = tokenizer(prompt, return_tensors="pt")
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
    tokens = model.generate(**inputs, max_new_tokens=length, do_sample=False)
    print(json.dumps(tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], True)))
"""
GPT2, LLAMA = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.timeout(600)


def generate_alone(model):
    require("fastapi", "httpx", "torch", "transformers")
    if (done := python("-c", DIRECT, model, str(LENGTHS), *PROMPTS)).returncode:
        unavailable(f"cannot run the model: {done.stderr.splitlines()[-1]}")
    return list(map(json.loads, done.stdout.splitlines()))


@pytest.fixture(scope="module")
def direct():
    return generate_alone(GPT2)


@pytest.fixture(scope="module")
def server(direct):
    # A token's cache takes 36 KiB, so there is room for 3,500.
    with serving("token_server.py", "--model", GPT2, "--max-streams=4", "--cache-mb=123") as client:
        yield client


def open_chat(server, prompt=PROMPTS[0], max_tokens=800):
    return server.stream("POST", "/chat", json={"prompt": prompt, "max_tokens": max_tokens})


def texts(reply):
    assert reply.headers["content-type"].startswith("text/event-stream")
    for line in filter(None, reply.iter_lines()):
        if line == "data: [DONE]":
            return
        yield json.loads(line.removeprefix("data: "))
    raise AssertionError("the response was cut short")


def steps(stats):
    return stats["batchers"][0]["batches"]


def wait_until_idle(server):
    return wait_for_stats(server, lambda stats: not stats["generations"])


def join_and_leave(server):
    """Each chat joins once the one before has begun, beside one that leaves without an end."""
    with contextlib.ExitStack() as stack:
        answers, chats = [], []
        with open_chat(server, "Write a long history of maps.") as leaver:
            next(unfinished := texts(leaver))
            for prompt, length in zip(PROMPTS[:3], LENGTHS, strict=False):
                chats.append(texts(stack.enter_context(open_chat(server, prompt, length))))
                answers.append(next(chats[-1]))
        unfinished.close()
        answers[1] += "".join(chats[1])
        chats.append(texts(stack.enter_context(open_chat(server, PROMPTS[3], LENGTHS[3]))))
        return [begun + "".join(rest) for begun, rest in zip([*answers, ""], chats, strict=True)]


def test_chats_and_bulk_jobs_match_a_lone_generate(server, direct):
    assert join_and_leave(server) == direct
    (batcher,) = server.get("/stats").json()["batchers"]
    assert batcher["items"] > 1.5 * batcher["batches"]
    job = {"prompts": [PROMPTS[0]] * 3, "max_tokens": LENGTHS[0]}
    assert server.post("/bulk", json=job).json() == [direct[0]] * 3
    queues = server.get("/stats").json()["queues"]
    assert queues["high"]["chunks"] and queues["low"]["chunks"]


def test_a_llamas_chats_match_a_lone_generate_too():
    direct = generate_alone(LLAMA)
    with serving("token_server.py") as server:
        assert join_and_leave(server) == direct


def test_a_long_prompt_is_read_over_several_steps_that_others_share(server):
    before = wait_until_idle(server)["batchers"][0]
    with open_chat(server) as other:
        next(unfinished := texts(other))
        assert server.post("/chat", json={"prompt": "word " * 640, "max_tokens": 1}).is_success
    unfinished.close()
    after = wait_until_idle(server)["batchers"][0]
    assert (after["items"] - before["items"]) - (after["batches"] - before["batches"]) >= 4


def test_a_client_that_leaves_frees_its_place_within_a_token(server):
    with open_chat(server) as reply:
        next(lines := reply.iter_lines())
        assert server.get("/stats").json()["generations"] == 1
    lines.close()
    on_leaving = steps(server.get("/stats").json())
    assert steps(wait_until_idle(server)) <= on_leaving + 1


@pytest.mark.parametrize(("max_tokens", "admitted"), [(800, 4), (1000, 3)], ids=["count", "cache"])
def test_past_a_bound_a_chat_is_refused_before_its_first_token(server, max_tokens, admitted):
    with contextlib.ExitStack() as stack:
        chats = [open_chat(server, max_tokens=max_tokens) for _ in range(admitted + 1)]
        assert [stack.enter_context(chat).status_code for chat in chats] == [200] * admitted + [503]
    wait_until_idle(server)


def test_bulk_jobs_leave_room_for_a_chat(server):
    job = {"prompts": PROMPTS[:2], "max_tokens": 12}
    with ThreadPoolExecutor(3) as clients:
        jobs = [clients.submit(server.post, "/bulk", json=job) for _ in range(3)]
        wait_for_stats(server, lambda stats: stats["generations"])
        chat = server.post("/chat", json={"prompt": "Hello", "max_tokens": 1})
    assert {chat.status_code, *(job.result().status_code for job in jobs)} == {200}


def test_a_prompt_that_is_too_long_is_refused(server):
    reply = server.post("/chat", json={"prompt": "word " * 2000})
    assert (reply.status_code, "Shorten the prompt" in reply.text) == (422, True)


@pytest.mark.parametrize("body", [r'{"prompt": "a\ud83d"}', '{"prompt": "a", "max_tokens": NaN}'])
def test_input_that_json_cannot_repeat_is_refused_too(server, body):
    reply = server.post("/chat", content=body, headers={"content-type": "application/json"})
    assert reply.status_code == 422
