"""The token server as transformers' manual builds it: a thread and a streamer for each request.

Arguments: the model, PyTorch's number of threads (0 for its own choice), and the port.
"""

import sys
import threading
from collections.abc import Iterator
from typing import Annotated

import torch  # before token_server, so that OpenMP keeps its defaults
import transformers
import uvicorn
from fastapi import Body, FastAPI, Response
from fastapi.responses import StreamingResponse
from token_server import Model, as_event

name, threads, port = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
if threads:
    torch.set_num_threads(threads)
model, app = Model(name), FastAPI()


def generate(prompt: str, max_tokens: int) -> Iterator[str]:
    streamer = transformers.TextIteratorStreamer(
        model.tokenizer, skip_prompt=True, skip_special_tokens=True
    )
    threading.Thread(target=model.generate, args=(prompt, max_tokens, streamer)).start()
    return streamer


@app.post("/chat")
async def chat(prompt: Annotated[str, Body()], max_tokens: Annotated[int, Body()]) -> Response:
    events = map(as_event, generate(prompt, max_tokens))
    return StreamingResponse(events, media_type="text/event-stream")


@app.post("/bulk")
def bulk(prompts: Annotated[list[str], Body()], max_tokens: Annotated[int, Body()]) -> list[str]:
    return ["".join(generate(prompt, max_tokens)) for prompt in prompts]


uvicorn.run(app, port=port, access_log=False)
