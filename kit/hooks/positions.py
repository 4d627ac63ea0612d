"""Resolve `at=` to positions. They count unpadded tokens, BOS included; negative ones count from the prompt's end."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Literal

from kit.hooks.tokens import EncodedPrompt, RowError, Tokenizer, convert_to_list, decode_ids


@dataclass(frozen=True)
class Span:
    """A span selects tokens by the text that they cover. With neither `text` nor `chars`, it covers the prompt.

    Attributes:
        text: A substring of the prompt, which must occur once unless `occurrence` is given.
        chars: A half-open character range, in place of `text`. For a chat, it refers to the rendered text.
        occurrence: Which occurrence of `text` to take, counted from 0.
        tokens: Which of the covering tokens to select: "last", "first", "ends" (those two) or "all".
        shift: How many tokens to move the selection by. It is an error to leave the prompt.
        window: How many tokens to add on the (left, right), clipped to the prompt.

    Example:
        >>> lm.positions(["The Louvre is in Paris"], kit.hooks.Span("in", window=(0, 1)))
        [[4, 5]]
    """

    text: str | None = None
    _: KW_ONLY
    chars: tuple[int, int] | None = None
    occurrence: int | None = None
    tokens: Literal["last", "first", "ends", "all"] = "last"
    shift: int = 0
    window: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        if self.tokens not in ("last", "first", "ends", "all"):
            raise ValueError(f"Unknown tokens={self.tokens!r}; choose from last, first, ends, all.")
        if self.text is not None and self.chars is not None:
            raise ValueError(f"A span takes text or chars, not both; got text={self.text!r}, chars={self.chars}.")
        if min(self.window) < 0:
            raise ValueError(f"window counts tokens to the left and right and cannot be negative, got {self.window}.")


# One entry for all rows, or a list with an entry per row. An entry is an index, a slice, a string, a Span, a list of
# those, or None to skip that row.
type At = int | str | Span | slice | Iterable[At] | None


def split_by_row(at: At, row_count: int) -> list[At]:
    """Return the entry of `at` for each row."""
    at = at.tolist() if at is not None and hasattr(at, "tolist") else at  # an array can be a scalar
    if isinstance(at, str | range) or not isinstance(at, Iterable):
        return [at] * row_count
    entries = convert_to_list(at, "at")
    if len(entries) != row_count:
        raise ValueError(
            f"`at` has {len(entries)} entries for {row_count} prompts; a list holds one entry per row "
            "(use a slice, or a list per row, for several positions)."
        )
    return entries


def resolve_positions(
    at: At, prompts: Sequence[EncodedPrompt], tokenizer: Tokenizer, continuation_length: int = 0
) -> list[list[int]]:
    """Return the positions that `at` selects in each prompt, or in the `continuation_length` tokens that follow it."""
    positions = []
    for row, (entry, prompt) in enumerate(zip(split_by_row(at, len(prompts)), prompts, strict=True)):
        try:
            positions.append(_resolve_entry(entry, prompt, tokenizer, len(prompt.ids) + continuation_length))
        except ValueError as error:
            raise RowError(row, f"{error} in {prompt.text[:120]!r}.") from None
    return positions


def _resolve_entry(entry: At, prompt: EncodedPrompt, tokenizer: Tokenizer, max_length: int) -> list[int]:
    length = len(prompt.ids)
    if entry is None:
        return []
    if isinstance(entry, str | Span):
        return _resolve_span(Span(entry) if isinstance(entry, str) else entry, prompt, tokenizer)
    if isinstance(entry, int | Integral) and not isinstance(entry, bool):
        if not -length <= entry < max_length:
            raise ValueError(f"position {entry} is outside the {max_length} tokens")
        return [int(entry) + length if entry < 0 else int(entry)]
    if isinstance(entry, slice):
        bounds = entry.start, entry.stop
        start, stop = (bound if bound is None or bound >= 0 else max(bound + length, 0) for bound in bounds)
        return list(range(max_length)[start : stop : entry.step])
    if not isinstance(entry, Iterable):
        raise ValueError(f"{entry!r} is not an index, a slice, a string or a Span")
    resolved = (_resolve_entry(item, prompt, tokenizer, max_length) for item in convert_to_list(entry, "at"))
    return list(dict.fromkeys(position for positions in resolved for position in positions))


def _resolve_span(span: Span, prompt: EncodedPrompt, tokenizer: Tokenizer) -> list[int]:
    if not prompt.offsets:
        raise ValueError("a span needs character offsets, from text and a fast tokenizer, and there are none")
    start, end = _find_character_range(span, prompt.text)
    mention = prompt.text[start:end]
    covering = [
        position
        for position, (token_start, token_end) in enumerate(prompt.offsets)
        if token_start < end and token_end > start and token_end > token_start
    ]
    if not covering:
        raise ValueError(f"no token covers {mention!r}")
    first, last = covering[0], covering[-1]

    if span.text is not None or span.chars is not None:
        ids = prompt.ids[first : last + 1]
        decoded = decode_ids(tokenizer, ids)
        if _extract_alphanumerics(mention) not in _extract_alphanumerics(decoded) and tokenizer.unk_token_id not in ids:
            raise ValueError(f"the tokenizer's offsets for {mention!r} point at {decoded!r}")
        overhang = prompt.text[prompt.offsets[first][0] : start] + prompt.text[end : prompt.offsets[last][1]]
        if span.text is not None and _extract_alphanumerics(overhang):
            raise ValueError(f"{mention!r} is only a part of {decoded!r}")

    selected = {"last": [last], "first": [first], "ends": [first, last], "all": range(first, last + 1)}[span.tokens]
    shifted = [position + span.shift for position in selected]
    if shifted[0] < 0 or shifted[-1] >= len(prompt.ids):
        raise ValueError(f"there is no token {span.shift:+d} from {mention!r}")
    left_window = range(max(shifted[0] - span.window[0], 0), shifted[0])
    right_window = range(shifted[-1] + 1, min(shifted[-1] + span.window[1] + 1, len(prompt.ids)))
    return [*left_window, *shifted, *right_window]


def _find_character_range(span: Span, text: str) -> tuple[int, int]:
    if span.text is None:
        start, end = span.chars or (0, len(text))
        if not 0 <= start < end <= len(text):
            raise ValueError(f"characters {start} to {end} are not a range")
        return start, end
    starts: list[int] = []  # includes overlapping matches; compiling a regex for each span would dominate the time
    while span.text and (start := text.find(span.text, starts[-1] + 1 if starts else 0)) >= 0:
        starts.append(start)
    if not starts:
        raise ValueError(f"{span.text!r} does not occur")
    if span.occurrence is None and len(starts) > 1:
        raise ValueError(f"{span.text!r} needs Span(text, occurrence=...), as it occurs {len(starts)} times")
    occurrence = span.occurrence or 0
    if not -len(starts) <= occurrence < len(starts):
        raise ValueError(f"there is no occurrence {occurrence} (counting from 0) of {span.text!r}")
    return starts[occurrence], starts[occurrence] + len(span.text)


def _extract_alphanumerics(text: str) -> str:
    """Return the ASCII letters and digits in lower case, which every tokenizer's normalisation preserves."""
    return re.sub(r"[^a-z0-9]", "", unicodedata.normalize("NFKD", text).lower())
