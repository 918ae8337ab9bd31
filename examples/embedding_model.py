"""Sentence embeddings from Xenova/all-MiniLM-L6-v2."""

from collections.abc import Iterable

import numpy as np
import onnxruntime
import tokenizers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from pydantic_core import to_json

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
BATCH_SIZE = 8  # On a CPU, larger batches only add padding.


def _session(path: str, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    # Its threads would otherwise spin after each call, on cores that other requests then need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class Model:
    def __init__(self, widths: Iterable[int] = (1,)) -> None:
        """ONNX Runtime fixes a session's threads for good, so there is one for each width."""
        path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
        self._sessions = {width: _session(path, width) for width in {1, *widths}}
        tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        tokenizer.enable_truncation(MAX_TOKENS)
        tokenizer.no_padding()  # Its file would have every text padded to 128 tokens.
        self._tokenizer = tokenizer

    def embed(self, texts: list[str], threads: int = 1) -> NDArray[np.float32]:
        """One unit vector per text: the mean over its tokens. It uses at most ``threads``."""
        session = self._sessions[max(width for width in self._sessions if width <= threads)]
        # Not `encode_batch`, whose pool of threads would compete with the model's for little gain.
        # JSON can hold half of a surrogate pair, which would fail everyone's texts in the batch.
        encodings = [self._tokenizer.encode(t.encode(errors="replace").decode()) for t in texts]
        longest = max(map(len, encodings))
        for encoding in encodings:
            encoding.pad(longest)
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        tokens = session.run(None, feeds)[0]
        sums = (mask[:, None, :].astype(np.float32) @ tokens)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed_as_json(self, texts: list[str], threads: int = 1) -> list[bytes]:
        """Encoding here, a batch at a time, spares the loop one long stall per large response."""
        return [to_json(vector) for vector in self.embed(texts, threads).tolist()]


def longest_first(texts: list[str]) -> list[str]:
    """The distinct texts, in an order in which a batch of neighbours needs little padding."""
    return sorted(dict.fromkeys(texts), key=len, reverse=True)


def in_order(texts: list[str], distinct: list[str], vectors: Iterable[bytes]) -> bytes:
    """Undo `longest_first`, giving one JSON array."""
    by_text = dict(zip(distinct, vectors, strict=True))
    return b"[" + b",".join(by_text[text] for text in texts) + b"]"
