"""A trained transformer, all-MiniLM-L6-v2, as 49 steps of four kernels: one await, and no GIL."""

import asyncio
import math

import numba
import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

import aiocpu

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, EPSILON = 6, 12, 1e-12
SENTENCES = ["A cat sits on the mat.", "A kitten lies on a rug.", "Shares fell on Monday."]

Array = NDArray[np.float32]
Weights = dict[str, Array]


@numba.njit(fastmath=True)
def dense(start: int, stop: int, x: Array, weight: Array, bias: Array, out: Array) -> None:
    """It is split by output feature, so that each core reads only its part of the weights."""
    for feature in range(start, stop):
        for token in range(len(x)):
            total = bias[feature]
            for i in range(x.shape[1]):
                total += x[token, i] * weight[feature, i]
            out[token, feature] = total


@numba.njit(fastmath=True)
def attend(start: int, stop: int, qkv: Array, out: Array) -> None:
    tokens, width = out.shape
    size = width // HEADS
    scores = np.empty(tokens, np.float32)
    for head in range(start, stop):
        query, key, value = head * size, width + head * size, 2 * width + head * size
        for token in range(tokens):
            scores[:] = 0
            for other in range(tokens):
                for i in range(size):
                    scores[other] += qkv[token, query + i] * qkv[other, key + i] / math.sqrt(size)
            top, total = scores.max(), 0.0
            for other in range(tokens):
                scores[other] = math.exp(scores[other] - top)
                total += scores[other]
            for i in range(size):
                mixed = 0.0
                for other in range(tokens):
                    mixed += scores[other] * qkv[other, value + i]
                out[token, query + i] = mixed / total


@numba.njit
def gelu(start: int, stop: int, x: Array) -> None:
    for i in range(start, stop):
        x[i] *= 0.5 * (1 + math.erf(x[i] / math.sqrt(2)))


@numba.njit
def add_and_norm(start: int, stop: int, x: Array, change: Array, gain: Array, bias: Array) -> None:
    for token in range(start, stop):
        row = x[token]
        for i in range(len(row)):
            row[i] += change[token, i]
        mean, spread = row.mean(), math.sqrt(row.var() + EPSILON)
        for i in range(len(row)):
            row[i] = (row[i] - mean) / spread * gain[i] + bias[i]


def load_weights() -> Weights:
    """With each layer's query, key and value projections joined into one."""
    weights: Weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    for layer in range(LAYERS):
        stem = f"encoder.layer.{layer}.attention.self"
        for kind in ("weight", "bias"):
            parts = [weights[f"{stem}.{part}.{kind}"] for part in ("query", "key", "value")]
            weights[f"{stem}.{kind}"] = np.concatenate(parts)
    return weights


def pair(weights: Weights, name: str) -> tuple[Array, Array]:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def network(weights: Weights, x: Array, places: Array) -> list[aiocpu.Step]:
    """Steps that turn the word vectors in ``x`` into the model's output, in place."""
    tokens, width = x.shape
    qkv, mixed, change, hidden = (np.empty((tokens, n * width), np.float32) for n in (3, 1, 1, 4))

    def project(name: str, source: Array, out: Array) -> aiocpu.Step:
        return aiocpu.Step(dense, out.shape[1], source, *pair(weights, name), out)

    def normalise(name: str, added: Array) -> aiocpu.Step:
        return aiocpu.Step(add_and_norm, tokens, x, added, *pair(weights, f"{name}.LayerNorm"))

    steps = [normalise("embeddings", places)]
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        steps += [
            project(f"{layer}.attention.self", x, qkv),
            aiocpu.Step(attend, HEADS, qkv, mixed),
            project(f"{layer}.attention.output.dense", mixed, change),
            normalise(f"{layer}.attention.output", change),
            project(f"{layer}.intermediate.dense", x, hidden),
            aiocpu.Step(gelu, hidden.size, hidden.reshape(-1)),
            project(f"{layer}.output.dense", hidden, change),
            normalise(f"{layer}.output", change),
        ]
    return steps


def with_numpy(weights: Weights, x: Array) -> Array:
    def project(name: str, x: Array) -> Array:
        weight, bias = pair(weights, name)
        return x @ weight.T + bias

    def normalise(name: str, x: Array) -> Array:
        gain, bias = pair(weights, f"{name}.LayerNorm")
        centred = x - x.mean(axis=1, keepdims=True)
        return centred / np.sqrt(x.var(axis=1, keepdims=True) + EPSILON) * gain + bias

    x = normalise("embeddings", x)
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        qkv = project(f"{layer}.attention.self", x).reshape(len(x), 3, HEADS, -1)
        query, key, value = qkv.transpose(1, 2, 0, 3)
        scores = query @ key.transpose(0, 2, 1) / math.sqrt(query.shape[-1])
        scores = np.exp(scores - scores.max(axis=2, keepdims=True))
        mixed = (scores / scores.sum(axis=2, keepdims=True) @ value).transpose(1, 0, 2)
        change = project(f"{layer}.attention.output.dense", mixed.reshape(x.shape))
        x = normalise(f"{layer}.attention.output", x + change)
        hidden = project(f"{layer}.intermediate.dense", x)
        hidden *= 0.5 * (1 + np.vectorize(math.erf)(hidden / math.sqrt(2)))
        x = normalise(f"{layer}.output", x + project(f"{layer}.output.dense", hidden))
    return x


async def main() -> None:
    weights = load_weights()
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    meanings = []
    async with aiocpu.Runtime() as runtime:
        for encoding in tokenizer.encode_batch(SENTENCES):
            x = weights["embeddings.word_embeddings.weight"][list(encoding.ids)]
            places = weights["embeddings.position_embeddings.weight"][: len(x)]
            places = places + weights["embeddings.token_type_embeddings.weight"][0]
            expected = with_numpy(weights, x + places)
            await runtime.run_steps(*network(weights, x, places), mode="high")
            np.testing.assert_allclose(x, expected, atol=1e-4)
            meanings.append(x.sum(axis=0) / np.linalg.norm(x.sum(axis=0)))
    for sentence, meaning in zip(SENTENCES, meanings, strict=True):
        print(f"{meanings[0] @ meaning:5.2f}  {sentence}")
    print("every token's vector matches NumPy's")


if __name__ == "__main__":
    asyncio.run(main())
