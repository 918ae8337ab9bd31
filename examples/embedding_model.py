"""Sentence embeddings from Xenova/all-MiniLM-L6-v2, on the calling thread alone."""

import numpy as np
import onnxruntime
import tokenizers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from pydantic_core import to_json

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
BATCH_SIZE = 8  # On a CPU, larger batches only add padding.


class Model:
    def __init__(self) -> None:
        # The caller spreads calls over the cores, so neither library should start a pool.
        tokenizers.set_max_threads(1)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(
            hf_hub_download(REPOSITORY, "onnx/model.onnx"),
            options,
            providers=["CPUExecutionProvider"],
        )
        tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        tokenizer.truncation = tokenizers.Truncation(max_length=MAX_TOKENS)
        tokenizer.padding = tokenizers.Padding()
        self._tokenizer = tokenizer.compile()

    def embed(self, texts: list[str]) -> NDArray[np.float32]:
        """One unit vector per text: the mean over its tokens."""
        encodings = self._tokenizer.encode_batch(texts)
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        tokens = self._session.run(None, feeds)[0]
        sums = (mask[:, None, :].astype(np.float32) @ tokens)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed_as_json(self, texts: list[str]) -> list[bytes]:
        """Encoding here, a batch at a time, spares the loop one long stall per large response."""
        return [to_json(vector) for vector in self.embed(texts).tolist()]


def sorted_batches(texts: list[str]) -> list[list[str]]:
    """The distinct texts, in batches of like length so that little is padding. Longest first."""
    distinct = sorted(dict.fromkeys(texts), key=len, reverse=True)
    return [distinct[start : start + BATCH_SIZE] for start in range(0, len(distinct), BATCH_SIZE)]


def in_order(texts: list[str], batches: list[list[str]], vectors: list[list[bytes]]) -> bytes:
    """Undo `sorted_batches`, giving one JSON array."""
    by_text: dict[str, bytes] = {}
    for batch, results in zip(batches, vectors, strict=True):
        by_text.update(zip(batch, results, strict=True))
    return b"[" + b",".join(by_text[text] for text in texts) + b"]"
