"""The token server's endpoints on transformers' own machinery, with the same weights.

"threads" is its manual's way: `generate` and a streamer on a thread for each request. "batched" is
its continuous batching, which `transformers serve` uses.
"""

import argparse
import asyncio
import threading
import uuid
from collections.abc import AsyncIterator
from typing import Annotated

import torch
import transformers
import uvicorn
from fastapi import Body, FastAPI, Response
from fastapi.responses import StreamingResponse
from token_model import Words, encode, load
from token_server import as_event

parser = argparse.ArgumentParser()
parser.add_argument("kind", choices=["threads", "batched"])
parser.add_argument("--model", required=True)
parser.add_argument("--torch-threads", type=int)
parser.add_argument("--batch-tokens", type=int, default=256)
parser.add_argument("--no-pack", action="store_true")
parser.add_argument("--port", type=int, required=True)
args = parser.parse_args()
if args.torch_threads:
    torch.set_num_threads(args.torch_threads)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
model, app = load(args.model, pack=not args.no_pack), FastAPI()


async def on_a_thread(prompt: str, max_tokens: int) -> AsyncIterator[str]:
    streamer = transformers.AsyncTextIteratorStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True
    )
    tokens = torch.tensor([encode(tokenizer, prompt)])
    options = {"max_new_tokens": max_tokens, "do_sample": False, "streamer": streamer}
    options |= {"attention_mask": torch.ones_like(tokens), "pad_token_id": tokenizer.eos_token_id}
    generate = torch.inference_mode()(model.generate)
    threading.Thread(target=generate, args=(tokens,), kwargs=options).start()
    async for text in streamer:
        yield text


async def in_the_batch(prompt: str, max_tokens: int) -> AsyncIterator[str]:
    name, outputs, words, sent = uuid.uuid4().hex, asyncio.Queue(), Words(tokenizer), 0
    manager.register_result_handler(name, outputs.put_nowait)
    manager.add_request(encode(tokenizer, prompt), name, max_tokens, streaming=True)
    while True:
        output = await outputs.get()
        assert output.error is None, output.error
        for token in output.generated_tokens[sent:]:
            sent += 1
            is_last = output.is_finished() and sent == len(output.generated_tokens)
            yield words.after(token, is_last=is_last)
        if output.is_finished():
            return


generate = on_a_thread
if args.kind == "batched":
    generate, model.generation_config.do_sample = in_the_batch, False
    # Its default sizes are for a GPU. No other server here shares prefixes, so nor does this.
    sizes = transformers.ContinuousBatchingConfig(
        num_blocks=128, page_size=64, max_batch_tokens=args.batch_tokens, allow_block_sharing=False
    )
    manager = model.init_continuous_batching(continuous_batching_config=sizes)
    manager.start()


@app.post("/chat")
async def chat(prompt: Annotated[str, Body()], max_tokens: Annotated[int, Body()]) -> Response:
    events = (as_event(text) async for text in generate(prompt, max_tokens))
    return StreamingResponse(events, media_type="text/event-stream")


@app.post("/bulk")
async def bulk(
    prompts: Annotated[list[str], Body()], max_tokens: Annotated[int, Body()]
) -> list[str]:
    async def complete(prompt: str) -> str:
        return "".join([text async for text in generate(prompt, max_tokens)])

    return await asyncio.gather(*map(complete, prompts))


uvicorn.run(app, port=args.port, access_log=False)
