"""Validate and tokenise the rows of a call: prompts for a language model, and texts for a classifier."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer

from kit.hooks.chat import render_chat

type Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]  # text, chat messages or token ids
type Prompts = Prompt | Iterable[Prompt]
type Texts = str | Iterable[str | Sequence[str]]  # a classifier's inputs, each a string or a pair of strings
type Option = str | Sequence[int]
type Options = str | Iterable[str | Iterable[Option]]  # strings for all rows, or a list for each row
type ModelInputs = dict[str, list[int]]  # the tokenizer's output for one text: input_ids, attention_mask and so on

MAX_CHARACTERS = 5_000_000  # about a million tokens; a longer text is rejected before tokenisation
_MAX_CHARACTER_BYTES = 4  # in UTF-8
# Parsers need the special tokens that separate a model's thinking from its answer.
_MARKER_PATTERN = re.compile("think|thought|reason|channel|message", re.IGNORECASE)


class RowError(ValueError):
    """One prompt or text of a call is invalid. The message reads "Row 3: reason".

    Args:
        row: The index of the prompt or text in the call's input.
        reason: What is wrong with it, as a clause that starts in lower case and does not mention the index.
    """

    def __init__(self, row: int, reason: str) -> None:
        super().__init__(row, reason)
        self.row, self.reason = row, reason

    def __str__(self) -> str:
        return f"Row {self.row}: {self.reason}"


@contextmanager
def renumber_rows(caller_rows: Sequence[int]) -> Iterator[None]:
    """Make a `RowError` name the caller's row, around a call whose row i is the caller's `caller_rows[i]`."""
    try:
        yield
    except RowError as error:
        raise RowError(caller_rows[error.row], error.reason) from None


def build_non_finite_error(row: int, quantity: str) -> RowError:
    """Return the error for a row whose `quantity`, such as "activations", holds NaN or infinity."""
    cure = "if the model is in float16, load it with dtype='float32' or 'bfloat16'"
    return RowError(row, f"the {quantity} are not finite; {cure}, and otherwise check the row's edits and the weights.")


@dataclass(frozen=True)
class EncodedPrompt:
    """One row as the model receives it. Token ids have no `offsets`, and a pair's `text` has a line for each text."""

    text: str
    ids: list[int]
    offsets: Sequence[tuple[int, int]] = ()  # by token: the range of `text` that it covers
    is_chat: bool = False
    inputs: ModelInputs = field(default_factory=dict)  # for a classifier only


def convert_to_list(values: Iterable[Any], name: str) -> list[Any]:
    """Return the argument `name` as a list. Refuse a container that does not iterate over its values in order."""
    if isinstance(values, Mapping | set | frozenset | bytes) or hasattr(type(values), "columns"):
        raise TypeError(f"`{name}` must be a list, an array or one column of a table, got a {type(values).__name__}.")
    return values.tolist() if hasattr(values, "tolist") else list(values)


def list_prompts(prompts: Prompts) -> list[Prompt]:
    """Return the prompts as a list. A single string or a single chat is a list of one."""
    rows: list[Any] = [prompts] if isinstance(prompts, str) else convert_to_list(prompts, "prompts")
    if not rows:
        raise ValueError("There are no prompts: `prompts` is empty.")
    return [rows] if isinstance(rows[0], Mapping) else rows


def list_options(options: Options, row_count: int) -> list[list[Option]]:
    """Return the options of each row."""
    entries: list[Any] = [options] if isinstance(options, str) else convert_to_list(options, "options")
    if all(isinstance(entry, str) for entry in entries):
        entries = [list(map(str, entries))] * row_count
    row_options: list[list[Option]] = [
        [entry] if isinstance(entry, str) else convert_to_list(entry, "options") for entry in entries
    ]
    if len(row_options) != row_count:
        raise ValueError(f"`options` has {len(row_options)} lists for {row_count} prompts; give one list, or one each.")
    if [] in row_options:
        raise RowError(row_options.index([]), "`options` is empty.")
    return row_options


def encode_prompts(tokenizer: Tokenizer, prompts: Prompts) -> list[EncodedPrompt]:
    """Render and tokenise each prompt."""
    rendered = [_render_prompt(tokenizer, prompt, row) for row, prompt in enumerate(list_prompts(prompts))]
    return _tokenize_prompts(tokenizer, rendered)


def encode_options(
    tokenizer: Tokenizer, prompts: Sequence[EncodedPrompt], row_options: Sequence[Sequence[Option]]
) -> tuple[list[EncodedPrompt], list[list[list[int]]]]:
    """Return each row's context, and the token ids that each of its options appends to that context.

    A prompt and an option are tokenised together. If a token straddles the two ("is " + "Paris"), the context is cut
    to the prefix that all of the row's options have in common, so that their scores stay comparable.
    """
    rows = list(zip(prompts, row_options, strict=True))
    joined = [_append_option(tokenizer, prompt, option) for prompt, options in rows for option in options]
    tokenized = iter(_tokenize_prompts(tokenizer, joined, with_offsets=False))
    contexts, continuations = [], []
    for row, (prompt, options) in enumerate(rows):
        sequences = [next(tokenized).ids for _ in options]
        length = min(count_common_prefix(prompt.ids, ids) for ids in sequences)
        if length == 0:
            raise RowError(row, "an option merges with the prompt's only token; start the option with a space.")
        if prompt.ids in sequences:
            raise RowError(row, f"one of the options {list(options)} is empty.")
        contexts.append(replace(prompt, ids=prompt.ids[:length], offsets=prompt.offsets[:length]))
        continuations.append([ids[length:] for ids in sequences])
    return contexts, continuations


def list_texts(texts: Texts, *, allow_pairs: bool = True) -> list[str | tuple[str, ...]]:
    """Return a classifier's inputs as a validated list. A single string or a tuple of two is a list of one."""
    is_pair = isinstance(texts, tuple) and len(texts) == 2 and isinstance(texts[0], str)
    entries: list[Any] = [texts] if isinstance(texts, str) or is_pair else convert_to_list(texts, "texts")
    rows = [
        tuple(convert_to_list(entry, f"texts[{row}]"))
        if isinstance(entry, Iterable) and not isinstance(entry, str)
        else entry
        for row, entry in enumerate(entries)
    ]
    if not rows:
        raise ValueError("There are no texts: `texts` is empty.")
    for row, entry in enumerate(rows):
        segments = entry if allow_pairs and isinstance(entry, tuple) and len(entry) == 2 else (entry,)
        if not all(isinstance(segment, str) for segment in segments):
            expected = "a string or a pair of strings" if allow_pairs else "a string"
            raise TypeError(f"Row {row}: an input is {expected}, not {entry!r}.")
        if not all(str(segment).strip() for segment in segments):
            raise RowError(row, "the input has an empty text.")
        _check_character_count(sum(map(len, segments)), row)
    return rows


def encode_texts(tokenizer: Tokenizer, texts: Texts, context_length: int) -> list[EncodedPrompt]:
    """Tokenise each of a classifier's inputs, without padding or truncation."""
    entries = list_texts(texts)
    batch = tokenizer(entries, return_attention_mask=True, return_offsets_mapping=tokenizer.is_fast, verbose=False)
    encoded = []
    for row, entry in enumerate(entries):
        inputs = {name: values[row] for name, values in batch.items()}
        ids, offsets = inputs["input_ids"], inputs.pop("offset_mapping", ())
        if len(ids) > context_length:
            size = f"{len(ids)} tokens, past the model's context length of {context_length}"
            raise RowError(row, f"the input {str(entry)[:60]!r} has {size}.")
        if offsets and isinstance(entry, tuple):  # the second text's offsets start again from 0
            shifts = [len(entry[0]) + 1 if sequence == 1 else 0 for sequence in batch.sequence_ids(row)]
            offsets = [(start + shift, end + shift) for (start, end), shift in zip(offsets, shifts, strict=True)]
        text = "\n".join(entry) if isinstance(entry, tuple) else entry
        encoded.append(EncodedPrompt(text, ids, offsets, inputs=inputs))
    return encoded


def get_hidden_token_ids(tokenizer: Tokenizer, visible_tokens: Container[object] = ()) -> set[int]:
    """Return the special tokens that generated text omits: all but `visible_tokens` and the markers of thinking."""
    return {
        token_id
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special and token.content not in visible_tokens and not _MARKER_PATTERN.search(token.content)
    }


def decode_ids(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Return the exact text of `ids`. Some tokenizers would otherwise remove the spaces before punctuation."""
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def decode_continuation(
    tokenizer: Tokenizer, prompt_ids: list[int], new_ids: list[int], hidden_ids: set[int] | None = None
) -> str:
    """Return the text that `new_ids` append to a prompt. Decoded alone, they could lose a leading space."""
    hidden_ids = get_hidden_token_ids(tokenizer) if hidden_ids is None else hidden_ids

    def decode_visible_ids(ids: list[int]) -> str:
        return decode_ids(tokenizer, [token_id for token_id in ids if token_id not in hidden_ids])

    # The context must start at a whole character. Byte fallback would otherwise discard the new bytes after it too.
    for length in range(1, _MAX_CHARACTER_BYTES + 1):
        if "\N{REPLACEMENT CHARACTER}" not in (prefix := decode_visible_ids(prompt_ids[-length:])):
            break
    text = decode_visible_ids(prompt_ids[-length:] + new_ids)
    return text.removeprefix(prefix) if text.startswith(prefix) else decode_visible_ids(new_ids)


def count_common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the length of the longest prefix that two sequences have in common."""
    mismatches = (index for index, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(mismatches, min(len(first), len(second)))


def _check_character_count(count: int, row: int) -> None:
    if count > MAX_CHARACTERS:
        raise RowError(row, f"the input has {count:,} characters, past the limit of {MAX_CHARACTERS:,}.")


def _append_option(tokenizer: Tokenizer, prompt: EncodedPrompt, option: Option) -> EncodedPrompt:
    if isinstance(option, str) and prompt.text:
        return EncodedPrompt(prompt.text + option, [], is_chat=prompt.is_chat)
    option_ids = tokenizer.encode(option, add_special_tokens=False) if isinstance(option, str) else map(int, option)
    return EncodedPrompt("", [*prompt.ids, *option_ids])


def _render_prompt(tokenizer: Tokenizer, prompt: Any, row: int) -> EncodedPrompt:
    """Return a prompt with only its text, or with only its ids if it has no text."""
    if isinstance(prompt, str) and prompt:
        return EncodedPrompt(prompt, [])
    if not isinstance(prompt, Iterable):
        raise TypeError(f"Row {row}: a prompt is a string, a list of chat messages or of token ids, not {prompt!r}.")
    items = convert_to_list(prompt, f"prompts[{row}]")
    if not items:
        start_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        if start_id is None:
            raise RowError(row, "the prompt is empty, and the tokenizer has no BOS or EOS token to start from.")
        return EncodedPrompt("", [start_id])
    if all(isinstance(item, int | Integral) for item in items):
        return EncodedPrompt("", list(map(int, items)))
    if not all(isinstance(item, Mapping) and {"role", "content"} <= item.keys() for item in items):
        raise TypeError(f"Row {row}: every chat message needs a 'role' and a 'content'.")
    if not tokenizer.chat_template:
        raise RowError(row, "the prompt is a chat, but the model has no chat template; use plain text or a chat model.")
    return EncodedPrompt(render_chat(tokenizer, items), [], is_chat=True)


def _find_prompt_tokens(ids: list[int], is_added: list[int]) -> slice:
    """Return the part of `ids` without an appended EOS, or a prepended BOS that the text already starts with."""
    if all(is_added):
        return slice(1)
    start, stop = is_added.index(0), len(ids) - is_added[::-1].index(0)
    return slice(start if ids[:start] == ids[start : 2 * start] else 0, stop)


def _tokenize_prompts(
    tokenizer: Tokenizer, prompts: list[EncodedPrompt], with_offsets: bool = True
) -> list[EncodedPrompt]:
    """Fill in the ids of the prompts that have text. A chat template supplies its own special tokens."""
    for row, prompt in enumerate(prompts):
        _check_character_count(len(prompt.text), row)
    tokenized = {}  # by (text, is_chat)
    for is_chat in {prompt.is_chat for prompt in prompts if prompt.text}:
        texts = list({prompt.text for prompt in prompts if prompt.text and prompt.is_chat == is_chat})
        outputs = {"return_offsets_mapping": with_offsets, "return_special_tokens_mask": True}
        batch = tokenizer(texts, add_special_tokens=not is_chat, verbose=False, **outputs)
        all_offsets = batch.get("offset_mapping") or [()] * len(texts)
        rows = zip(texts, batch["input_ids"], all_offsets, batch["special_tokens_mask"], strict=True)
        for text, ids, offsets, is_added in rows:
            kept = _find_prompt_tokens(ids, is_added)
            tokenized[text, is_chat] = EncodedPrompt(text, ids[kept], offsets[kept], is_chat)
    prompts = [tokenized.get((prompt.text, prompt.is_chat), prompt) for prompt in prompts]
    for row, prompt in enumerate(prompts):
        if not prompt.ids:
            raise RowError(row, f"the tokenizer produces no tokens for {prompt.text!r}.")
    return prompts
