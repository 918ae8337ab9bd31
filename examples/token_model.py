"""Advance many chats by one token each, in one forward pass of a transformers model.

A step lays all its chats' new tokens end to end, as one sequence with no padding. Every layer but
attention treats tokens alike, so the weights are read once for them all. Attention is ours: it
gives each chat its own tokens and its own cache. So nothing is copied when a chat joins or leaves.
"""

from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers.pytorch_utils import Conv1D

# A step reads at most this many tokens of prompts, so a long prompt slows the other chats for
# several steps, and never stops them.
PROMPT_TOKENS = 128
STEP_TOKENS = 32  # A step's fixed cost, of reading the weights, is like that of this many tokens.


class BadPrompt(ValueError):
    pass


class PackedLinear(torch.nn.Module):
    """A linear layer whose weights are laid out once for oneDNN, and not again in every call."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 16)
        self._bias = None if bias is None else bias.detach()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")


def load(name: str, *, pack: bool) -> transformers.PreTrainedModel:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    for parent in list(model.modules()) if pack and torch.backends.mkldnn.is_available() else ():
        for attribute, layer in parent.named_children():
            if type(layer) is torch.nn.Linear:
                setattr(parent, attribute, PackedLinear(layer.weight, layer.bias))
            elif type(layer) is Conv1D:  # GPT-2's linear layer, with its weights transposed
                setattr(parent, attribute, PackedLinear(layer.weight.T, layer.bias))
    return model


def encode(tokenizer: transformers.PreTrainedTokenizerBase, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer.encode(prompt or tokenizer.eos_token, verbose=False)
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


class Words(transformers.TextStreamer):
    """Turns tokens into text, holding each word back until it is complete."""

    def __init__(self, tokenizer: transformers.PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self._text = ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._text += text

    def after(self, token: int, *, is_last: bool) -> str:
        self.put(torch.tensor([token]))
        if is_last:
            self.end()
        text, self._text = self._text, ""
        return text


class Chat:
    """One generation's state. Only the step that it is in touches it."""

    def __init__(self, prompt: list[int], max_tokens: int, words: Words) -> None:
        self.unread = prompt  # the tokens that the model has yet to see
        self.length = 0  # how many it has seen
        self.capacity = len(prompt) + max_tokens
        self.cache: dict[torch.nn.Module, torch.Tensor] = {}  # each layer's keys and values
        self.words = words

    def is_open(self) -> bool:
        return bool(self.unread)


class Span(NamedTuple):
    """Where a chat's tokens lie in a step."""

    chat: Chat
    start: int
    count: int
    mask: torch.Tensor | None  # which of the chat's tokens each of these may see; None for all


def attend(
    layer: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    spans: list[Span],
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """transformers calls this in each layer. The tensors are [1, heads, tokens, features]."""
    counts, outputs = [span.count for span in spans], []
    pairs = torch.stack((key, value)).split(counts, 3)
    for (chat, _, count, mask), queries, pair in zip(
        spans, query.split(counts, 2), pairs, strict=True
    ):
        if layer not in chat.cache:
            chat.cache[layer] = pair.new_empty(*pair.shape[:3], chat.capacity, pair.shape[4])
        cache = chat.cache[layer]
        cache.narrow(3, chat.length, count).copy_(pair)
        keys, values = cache.narrow(3, 0, chat.length + count).unbind()
        outputs.append(
            scaled_dot_product_attention(
                queries, keys, values, mask, scale=scaling, enable_gqa=True
            )
        )
    return torch.cat(outputs, 2).transpose(1, 2), None


transformers.AttentionInterface.register("each_chat", attend)


class Model:
    def __init__(self, name: str, *, pack: bool = True) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model = load(name, pack=pack)
        config, ends = self._model.config, self._model.generation_config.eos_token_id
        self._ends = set(ends) if isinstance(ends, list) else {ends}
        # `attend` has no sliding window, so a chat must fit in one.
        self.context = getattr(config, "sliding_window", None) or config.max_position_embeddings
        self.token_bytes = self._take_over_attention(name)

    @torch.inference_mode()
    def _take_over_attention(self, name: str) -> int:
        """Check that steps give the model's own numbers. Return the size of a token's cache."""
        prompt = encode(self._tokenizer, "One, two, three, four")
        expected = self._model(torch.tensor([prompt])).logits[0, -1]
        self._model.set_attn_implementation("each_chat")
        chat, other = self.begin(prompt, 0), self.begin(prompt[::-1], 0)
        self._read({chat: 2})
        logits = self._read({other: 3, chat: len(chat.unread)})[-1]
        if not torch.allclose(logits, expected, atol=1e-2):
            raise ValueError(
                f"{name} does not mix its tokens by plain attention alone, so its chats cannot "
                "share a step. Choose a model like GPT-2 or Llama."
            )
        return sum(cache.nbytes for cache in chat.cache.values()) // chat.capacity

    def encode(self, prompt: str, max_tokens: int, limit: int) -> list[int]:
        tokens = encode(self._tokenizer, prompt)
        limit, whose = min((limit, "--cache-mb"), (self.context, "the model"))
        if len(tokens) + max_tokens > limit:
            raise BadPrompt(
                f"the prompt's {len(tokens)} tokens and max_tokens={max_tokens} exceed the limit "
                f"of {limit} that {whose} sets. Shorten the prompt, or lower max_tokens."
            )
        return tokens

    def begin(self, prompt: list[int], max_tokens: int) -> Chat:
        return Chat(prompt, max_tokens, Words(self._tokenizer))

    @staticmethod
    def cost(chats: list[Chat]) -> int:
        """About how long a step of these takes, in tokens."""
        return STEP_TOKENS + sum(min(len(chat.unread), PROMPT_TOKENS) for chat in chats)

    @torch.inference_mode()
    def step(self, chats: list[Chat]) -> list[str | None]:
        """Each chat's next text, or None if the model is still reading its prompt."""
        counts, room = {}, PROMPT_TOKENS
        # Short prompts go first, but every chat reads at least one token.
        for chat in sorted(chats, key=lambda chat: len(chat.unread)):
            counts[chat] = min(len(chat.unread), 1 + room)
            room -= counts[chat] - 1
        texts = {}
        for chat, token in zip(counts, self._read(counts).argmax(1).tolist(), strict=True):
            if not chat.unread:
                is_last = token in self._ends or chat.length + 1 == chat.capacity
                chat.unread = [] if is_last else [token]
                texts[chat] = chat.words.after(token, is_last=is_last)
        return [texts.get(chat) for chat in chats]

    def _read(self, counts: dict[Chat, int]) -> torch.Tensor:
        """Show the model that many tokens of each chat. Return the logits after each one's last."""
        tokens, positions, spans = [], [], []
        for chat, count in counts.items():
            seen, mask = chat.length, None
            if count > 1:
                mask = torch.ones(count, seen + count, dtype=torch.bool).tril(seen)
            spans.append(Span(chat, len(tokens), count, mask))
            tokens += chat.unread[:count]
            positions += range(seen, seen + count)
        logits = self._model(
            torch.tensor([tokens]),
            position_ids=torch.tensor([positions]),
            logits_to_keep=torch.tensor([span.start + span.count - 1 for span in spans]),
            use_cache=False,
            spans=spans,
        ).logits[0]
        for chat, count in counts.items():
            chat.length, chat.unread = chat.length + count, chat.unread[count:]
        return logits
