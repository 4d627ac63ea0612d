"""Parse the options of multiple-choice questions, and find the option that each answer refers to."""

import ast
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from string import ascii_uppercase
from typing import NamedTuple

import pandas as pd

from kit.data.tables import SourceTable, normalize_cell

_LABEL_ANSWER = re.compile(r"(?i)(?:option |choice )?\(?(?P<label>(?a:[a-z]|\d+))(?:[).:]\s*(?P<text>.*))?")
_INTEGER = re.compile(r"(\d{1,2})(?:\.0)?")
# NumPy prints arrays without commas, and nested ones as `array([...], dtype=object)`.
_ARRAY_SYNTAX = re.compile(
    r"""(?P<item>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\d\.?)(?P<gap>\s+(?=['"\d-]))?|array(?=\()|,\s*dtype=[^)]*"""
)
_MIN_TEXT_FRACTION = 0.9  # if this many answers are an option's text, the others are errors and not indices
_DESCRIPTIONS = {
    "letter": "an option's letter",
    "text": "an option's text",
    "index0": "an option's index from 0",
    "index1": "an option's index from 1",
}


class Choices(NamedTuple):
    """One question's options.

    Attributes:
        texts: The text of each option, or "" if it is blank.
        labels: The source's own label for each option, if it has any.
    """

    texts: Sequence[str]
    labels: Sequence[str] = ()


def format_text(cell: object) -> str:
    """Return a string unchanged, a null or blank cell as "", and any other cell as a spreadsheet displays it."""
    if pd.isna(cell) is True or not str(cell).strip():
        return ""
    return cell if isinstance(cell, str) else normalize_cell(cell)


def parse_literal(cell: object) -> object:
    """Return the list or dict that a string holds, as JSON, Python or NumPy writes it, or else `cell` unchanged."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "(", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            source = _ARRAY_SYNTAX.sub(lambda match: (match["item"] or "") + ("," if match["gap"] else ""), cell)
            return ast.literal_eval(source.strip())
    return cell


def parse_choices(cell: object) -> Choices:
    """Parse a cell that holds all of a question's options. An unrecognised cell has no options.

    TruthfulQA marks the correct option with 1 and the others with 0. Those marks are returned as the labels.
    """
    match parse_literal(cell):
        case {"text": Collection() as texts, "label": Collection() as labels} if len(texts) == len(labels):
            pairs = sorted(zip(map(str, labels), texts, strict=True), key=lambda pair: (len(pair[0]), pair[0]))
        case {"choices": Collection() as texts, "labels": Collection() as marks} if len(texts) == len(marks):
            pairs = list(zip(map(str, marks), texts, strict=True))
        case {"text": texts, **other_fields} if "label" not in other_fields:
            return parse_choices(texts)
        case Mapping() as marks if set(map(repr, marks.values())) == {"0", "1"} and marks.keys() != {"A", "B"}:
            return parse_choices({"choices": marks.keys(), "labels": marks.values()})
        case Mapping() as texts_by_label if all(len(str(label)) == 1 for label in texts_by_label):
            return parse_choices({"text": texts_by_label.values(), "label": texts_by_label.keys()})
        case Collection() as items if not isinstance(items, str | bytes | set | Mapping):
            if not all(isinstance(item, Mapping) for item in items):
                return Choices(list(map(format_text, items)))
            fields = [field for field in ("text", "label") if all(field in item for item in items)]
            return parse_choices({field: [item[field] for item in items] for field in fields})
        case _:
            pairs = []
    return Choices([format_text(text) for _, text in pairs], [label.upper() for label, _ in pairs])


def resolve_answers(table: SourceTable, answers: pd.Series, choices: Sequence[Choices], answer_type: str) -> list[str]:
    """Return each of `answers` as a letter of its row's non-blank options. `answer_type` is inferred if it is empty."""
    answers = answers.map(format_text)
    indices = pd.DataFrame(
        {name: list(map(match, answers, choices)) for name, match in ANSWER_TYPES.items()}, answers.index, dtype=float
    )  # [rows, answer types]
    has_labels = all(row.labels for row in choices)
    answer_types = [answer_type] if answer_type else _infer_answer_types(indices.notna().mean(), has_labels)
    if (is_unmatched := indices[answer_types].isna().all(axis=1)).any():
        line = is_unmatched.idxmax()
        expected = " or ".join(_DESCRIPTIONS[name] for name in answer_types)
        raise table.create_error(line, f"the answer {answers[line]!r} is not {expected}")

    if indices[answer_types].count().max() < len(answers):  # in a mixed column, a number could still be an index
        answer_types = list(ANSWER_TYPES)
    indices = indices[answer_types]
    if (is_ambiguous := indices.min(axis=1) < indices.max(axis=1)).any():
        line = is_ambiguous.idxmax()
        settings = [
            f"answer={f'{answers.name}:{name}'!r} if it is {_DESCRIPTIONS[name]}"
            for name in answer_types
            if indices[name].notna().all()
        ]
        cure = f"set {', or '.join(settings)}" if settings else "replace it with the correct option's letter"
        raise table.create_error(line, f"the answer {answers[line]!r} could mean different options; {cure}")
    return [
        ascii_uppercase[sum(map(bool, row.texts[: int(index)]))]
        for row, index in zip(choices, indices.min(axis=1), strict=True)
    ]


def _infer_answer_types(match_fractions: pd.Series, has_labels: bool) -> list[str]:
    """Return the answer types that a column can have, given the fraction of its rows that each type matches."""
    if has_labels and match_fractions["letter"] == 1:
        return ["letter"]
    best_types = list(match_fractions.index[match_fractions == match_fractions.max()])
    is_mostly_text = _MIN_TEXT_FRACTION <= match_fractions["text"] < 1 and match_fractions["letter"] < 1
    if match_fractions.max() == 1 and not is_mostly_text:
        return best_types
    # No type fits, so the column mixes letters and texts, or the type determines which row is reported as invalid.
    return best_types[:1] if best_types[0].startswith("index") and not is_mostly_text else ["letter", "text"]


def _match_by_letter(answer: str, choices: Choices) -> int | None:
    """Match "B", "(b)" or "B. ice", or a label of the source's own. Text after the letter must be that option's."""
    if not (match := _LABEL_ANSWER.fullmatch(normalize_cell(answer))):
        return None
    labelled_texts = enumerate(zip(choices.labels or ascii_uppercase, choices.texts, strict=False))
    indices = [
        index
        for index, (label, text) in labelled_texts
        if text and label == match["label"].upper() and _fold_text(match["text"] or text) == _fold_text(text)
    ]
    return indices[0] if len(indices) == 1 else None


def _match_by_text(answer: str, choices: Choices) -> int | None:
    """Match an option's text exactly, or else regardless of case, spacing and final full stops."""
    texts = {text for text in choices.texts if text and _fold_text(text) == _fold_text(answer)}
    texts = texts & {answer} or texts
    return choices.texts.index(texts.pop()) if len(texts) == 1 else None


def _match_by_index(start: int, answer: str, choices: Choices) -> int | None:
    index = int(match[1]) - start if (match := _INTEGER.fullmatch(answer.strip())) else -1
    return index if 0 <= index < len(choices.texts) and choices.texts[index] else None


def _fold_text(text: str) -> str:
    return normalize_cell(text).casefold().rstrip(".")


ANSWER_TYPES: dict[str, Callable[[str, Choices], int | None]] = {
    "letter": _match_by_letter,
    "text": _match_by_text,
    "index0": partial(_match_by_index, 0),
    "index1": partial(_match_by_index, 1),
}
