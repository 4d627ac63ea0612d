"""Sampling, stopping and the state of one `generate` call. A checkpoint's own generation defaults never apply."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import TopKLogitsWarper, TopPLogitsWarper

from kit.hooks.plan import Plan
from kit.hooks.tokens import build_non_finite_error, convert_to_list, decode_continuation, get_hidden_token_ids

type Stop = str | Callable[[str], bool] | Sequence[str] | Sequence[Callable[[str], bool] | None] | None

_NOT_FINITE = -1  # sampled in place of a token, so that the check needs no transfer of its own
_CPU_SAMPLING_ROWS = 16  # the logits of this many rows stay in the processor's cache


@dataclass(frozen=True)
class SamplingParams:
    """The decoding options of a call to `LanguageModel.generate`.

    Attributes:
        max_new_tokens: The maximum number of tokens to generate for each prompt.
        temperature: The sampling temperature. 0 is greedy decoding.
        top_k: If set, only this many of the likeliest tokens are sampled.
        top_p: If set, only the likeliest tokens that make up this much probability are sampled.
        seed: One seed, which is combined with each row's index, or a seed for each row.
        stop: The strings or functions that end a row early.
    """

    max_new_tokens: int
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | Sequence[int] = 0
    stop: Stop = None

    def __post_init__(self) -> None:
        for name, value in {"seed": self.seed, "stop": self.stop}.items():
            is_stop_set = name == "stop" and isinstance(value, set | frozenset)  # whose order does not matter
            if isinstance(value, Iterable) and not isinstance(value, Sequence) and not is_stop_set:
                object.__setattr__(self, name, convert_to_list(value, name))
        if self.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, got {self.max_new_tokens}.")
        if self.temperature < 0:
            raise ValueError(f"temperature must be 0 (greedy) or more, got {self.temperature}.")
        if self.temperature == 0 and (self.top_k or self.top_p):
            raise ValueError(f"top_k={self.top_k} and top_p={self.top_p} need a temperature above 0.")


@dataclass(frozen=True)
class Generation:
    """The result for one prompt of `LanguageModel.generate(..., details=True)`.

    Attributes:
        text: The new text, without EOS or a stop string.
        token_ids: Every token that was generated, EOS included.
        finish_reason: Whether the row ended at an EOS token, at a `stop` criterion or at `max_new_tokens`.
        decoding: The options of the call.
    """

    text: str
    token_ids: list[int]
    finish_reason: Literal["eos", "stop", "length"]
    decoding: SamplingParams


class GenerationState:
    """Owns everything that a generation changes: the growing sequences, the random generators and the results."""

    def __init__(
        self,
        plan: Plan,
        params: SamplingParams,
        eos_token_ids: set[int],
        progress_bar: "tqdm[NoReturn]",
        on_finish: Callable[[int, Generation], None] | None,
    ) -> None:
        self.plan, self.params, self.eos_token_ids = plan, params, eos_token_ids
        self.progress_bar, self.on_finish = progress_bar, on_finish
        self.sequences = [list(ids) for ids in plan.sequences]
        self.results: dict[int, Generation] = {}

        row_count, seed, stop = len(self.sequences), params.seed, params.stop
        seeds = seed if isinstance(seed, Sequence) else [[seed, row] for row in range(row_count)]
        is_per_row = isinstance(stop, Sequence) and not all(isinstance(entry, str) for entry in stop)
        self._stops = stop if isinstance(stop, Sequence) and is_per_row else [stop] * row_count
        for name, entries in {"seed": seeds, "stop": self._stops}.items():
            if len(entries) != row_count:
                raise ValueError(f"`{name}` has {len(entries)} entries for {row_count} prompts.")
        stop_strings = [stop] if isinstance(stop, str) else stop if isinstance(stop, Iterable) else ()
        self._hidden_ids = get_hidden_token_ids(plan.tokenizer, visible_tokens=stop_strings)
        self._generators = [np.random.default_rng(seed) for seed in seeds if params.temperature]

    def count_new_tokens(self, row: int) -> int:
        """Return how many tokens the row has generated so far."""
        return len(self.sequences[row]) - len(self.plan.sequences[row])

    def append_next_tokens(self, rows: Sequence[int], logits: Tensor) -> Tensor:
        """Select each row's next token from `logits` [rows, vocabulary], and record the rows that it finishes.

        The token ids [rows] are read back in one transfer, and are returned on the device of `logits`.
        """
        chunk_size = _CPU_SAMPLING_ROWS if logits.is_cpu else len(rows)
        chunks = [slice(start, start + chunk_size) for start in range(0, len(rows), chunk_size)]
        token_ids = torch.cat([self._select_tokens(rows[chunk], logits[chunk]) for chunk in chunks])
        for row, token_id in zip(rows, token_ids.tolist(), strict=True):
            if token_id == _NOT_FINITE:
                raise build_non_finite_error(row, "logits")
            self.sequences[row].append(token_id)
            if result := self._build_result(row):
                self.results[row] = result
                self.progress_bar.update(self.params.max_new_tokens - len(result.token_ids))
                if self.on_finish is not None:
                    self.on_finish(row, result)
        self.progress_bar.update(len(rows))
        return token_ids

    def _select_tokens(self, rows: Sequence[int], logits: Tensor) -> Tensor:
        best = logits.max(-1)
        token_ids = self._sample_tokens(rows, logits) if self.params.temperature else best.indices
        return torch.where(best.values.isfinite(), token_ids, _NOT_FINITE)

    def _sample_tokens(self, rows: Sequence[int], logits: Tensor) -> Tensor:
        scores = logits.float() / self.params.temperature
        if self.params.top_k:
            scores = TopKLogitsWarper(self.params.top_k)(None, scores)
        if self.params.top_p:
            scores = TopPLogitsWarper(self.params.top_p)(None, scores)
        # Gumbel-max, first over blocks of the vocabulary and then within the chosen block. It takes 2√V random
        # numbers, and unlike inverting the CDF it is robust to rounding that differs between batches.
        block_size = math.isqrt(scores.shape[1] - 1) + 1
        padded = torch.nn.functional.pad(scores, (0, block_size**2 - scores.shape[1]), value=-math.inf)
        blocks = padded.view(-1, block_size, block_size)
        draws = np.stack([self._generators[row].gumbel(size=(2, block_size)) for row in rows], dtype=np.float32)
        noise = torch.from_numpy(draws).to(blocks.device)  # [rows, 2, block_size]
        block_indices = (blocks.logsumexp(-1) + noise[:, 0]).argmax(-1)
        chosen_blocks = blocks[torch.arange(len(blocks), device=blocks.device), block_indices]  # [rows, block_size]
        return block_indices * block_size + (chosen_blocks + noise[:, 1]).argmax(-1)

    def _build_result(self, row: int) -> Generation | None:
        """Return the row's result if its last token finishes it."""
        at_eos = self.sequences[row][-1] in self.eos_token_ids
        at_limit = self.count_new_tokens(row) == self.params.max_new_tokens
        if not (at_eos or at_limit or self._stops[row]):
            return None
        prompt_ids = self.plan.sequences[row]
        new_ids = self.sequences[row][len(prompt_ids) :]
        text = decode_continuation(
            self.plan.tokenizer, prompt_ids, new_ids[:-1] if at_eos else new_ids, self._hidden_ids
        )
        if (stopped_text := _apply_stop_criteria(text, self._stops[row])) is not None:
            return Generation(stopped_text, new_ids, "eos" if at_eos and stopped_text == text else "stop", self.params)
        return Generation(text, new_ids, "eos" if at_eos else "length", self.params) if at_eos or at_limit else None


def _apply_stop_criteria(text: str, stop: Stop) -> str | None:
    """Return the final text if one row's `stop` ends it here, and otherwise None."""
    if callable(stop):
        return text if stop(text) else None
    strings = [stop] if isinstance(stop, str) else map(str, stop or ())
    matches = [text.index(string) for string in strings if string in text]
    return text[: min(matches)] if matches else None
