"""Read tables of multiple-choice questions."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from string import ascii_uppercase

import pandas as pd

from kit.data.choices import ANSWER_TYPES, Choices, format_text, parse_choices, parse_literal, resolve_answers
from kit.data.tables import Source, SourceTable, normalize_cell, normalize_name

_QUESTION_COLUMNS = "question", "stem", "question stem"
_FALLBACK_QUESTION_COLUMNS = "prompt", "ctx"
_ANSWER_COLUMNS = "answer", "correct answer", "correct", "correct option", "answer key", "ground truth"
_FALLBACK_ANSWER_COLUMNS = "label", "key", "answer index", "gold"
_MARKED_COLUMN = "mc1_targets"  # TruthfulQA's options, of which the correct one has the label 1
_LIST_COLUMNS = "options", "choices", "answer choices", "endings", _MARKED_COLUMN
_PASSAGE_COLUMNS = "passage", "context", "article"
_OPTION_HEADER = re.compile(
    r"(?:option|choice|answer|opt|op)?(?P<letter>[a-z])|(?:option|choice|answer|opt|ending)(?P<number>\d+)"
)
# The hub's MMLU and HellaSwag, whose answers count from 0, even in a sample that has no 0.
_MMLU_COLUMNS = {"question", "subject", "choices", "answer"}
_HELLASWAG_COLUMNS = {"ctx", "endings", "label"}


def read_questions(
    source: Source = "questions",
    question: str | None = None,
    options: Sequence[str] | None = None,
    answer: str | None = None,
) -> pd.DataFrame:
    """Read multiple-choice questions from a table.

    MMLU, ARC, OpenBookQA, CommonsenseQA, HellaSwag, RACE and TruthfulQA's mc1 need no argument but `source`.

    Args:
        source: A table, as for `read_table`.
        question: The column of questions. By default, one called question, stem or prompt. A column called passage,
            context or article is prepended to each question.
        options: The option columns, in order. By default, one column of lists called options or choices, or else the
            columns called A, B, ... or option 1, option 2, ...
        answer: The column that holds the correct option's letter, text or index. By default, one called answer, answer
            key or label. Its type is inferred from all rows. If they leave it ambiguous, append ":letter", ":text",
            ":index0" or ":index1" to the column's name, as in "answer:index0" for indices that count from 0.

    Returns:
        Each row's `question`, its non-blank `options` as a tuple, and its `answer` as a letter of those options. Texts
        are unchanged, and options with labels of their own are in the order of those labels.

    Example:
        >>> quiz = pd.DataFrame({"question": ["Which is cold?"], "A": ["fire"], "B": ["ice"], "answer": ["ice"]})
        >>> kit.data.read_questions(quiz)
                 question      options answer
        0  Which is cold?  (fire, ice)      B
    """
    return read_questions_with_passages(source, question, options, answer).drop(columns="passage")


def read_questions_with_passages(
    source: Source, question: str | None = None, options: Sequence[str] | None = None, answer: str | None = None
) -> pd.DataFrame:
    """Return the table of `read_questions`, with the `passage` that each question starts with, or a null."""
    table = SourceTable.read(source) if question else _add_mmlu_header(SourceTable.read(source))
    name, separator, answer_type = (answer or "").rpartition(":")
    answer, answer_type = (name, answer_type) if separator and answer_type in ANSWER_TYPES else (answer, "")
    question = _select_column(table, "question", question, _QUESTION_COLUMNS, _FALLBACK_QUESTION_COLUMNS)
    has_option_columns = bool(
        options or table.find_columns(*_LIST_COLUMNS) or _index_option_columns(table, [question])[1:]
    )
    table = _unpack_question_column(table, question, parse_literal if has_option_columns else _parse_inline_options)
    if not answer and (marked_column := table.find_column(_MARKED_COLUMN)):
        answers = pd.Series("1", table.cells.index, name=marked_column)
    else:
        answers = table.get_non_null_column(
            _select_column(table, "answer", answer, _ANSWER_COLUMNS, _FALLBACK_ANSWER_COLUMNS)
        )
    if options:
        option_columns = [table.require_column(name) for name in ([options] if isinstance(options, str) else options)]
    else:
        option_columns = _infer_option_columns(table, excluded=(question, answers.name))
    choices = [_parse_row(table, line, cells) for line, *cells in table.cells[option_columns].itertuples()]
    has_hub_schema = set(table.cells) == _MMLU_COLUMNS or set(table.cells) >= _HELLASWAG_COLUMNS
    if has_hub_schema and set(answers.map(format_text)) <= set("0123"):
        answer_type = answer_type or "index0"

    stems = table.get_non_null_column(question).map(format_text)
    passage_column = table.find_column(*(name for name in _PASSAGE_COLUMNS if table.find_column(name) != question))
    passages = table.cells[passage_column].map(format_text) if passage_column else [""] * len(stems)
    questions = pd.DataFrame(
        {
            "question": [
                stem if not passage or stem.startswith(f"{passage}\n") else f"{passage}\n{stem}"
                for passage, stem in zip(passages, stems, strict=True)
            ],
            "options": [tuple(filter(None, row.texts)) for row in choices],
            "answer": resolve_answers(table, answers, choices, answer_type),
            "passage": [passage or None for passage in passages],
        }
    )
    question_columns = [passage_column, question] if passage_column else question
    questions.attrs["columns"] = {"question": question_columns, "options": option_columns, "answer": answers.name}
    return questions


def _add_mmlu_header(table: SourceTable) -> SourceTable:
    """Name the columns of a table without a header, whose rows are a question, its options and a letter."""
    if table.find_columns(*_QUESTION_COLUMNS, *_FALLBACK_QUESTION_COLUMNS):
        return table
    rows = pd.DataFrame.from_dict(table.grid, "index", object).sort_index(axis=1) if table.grid else table.cells
    letters = list(ascii_uppercase[: len(rows.columns) - 2])
    is_headerless = table.grid or all(map(str.isdecimal, rows.columns))  # pandas numbers the columns of such a file
    if not is_headerless or not rows.iloc[:, -1].map(normalize_cell).isin(letters).all():
        return table
    return replace(table, cells=rows.set_axis(["question", *letters, "answer"], axis=1))


def _select_column(
    table: SourceTable, parameter: str, header: str | None, names: Sequence[str], fallback_names: Sequence[str]
) -> str:
    """Return the column `header`, or if that is empty, the only one among `names` or else among `fallback_names`."""
    if header:
        return table.require_column(header)
    return table.choose_column(parameter, table.find_columns(*names) or table.find_columns(*fallback_names))


def _unpack_question_column(table: SourceTable, column: str, parse: Callable[[object], object]) -> SourceTable:
    """Move options that are inside the question cells, as in ARC's JSON Lines and CSV, to a column `choices`."""
    cells = table.get_non_null_column(column).map(parse)
    is_nested = cells.map(lambda cell: isinstance(cell, Mapping) and "stem" in cell)
    if not is_nested.any():
        return table
    if not is_nested.all():
        raise table.create_error(is_nested.idxmin(), f"{column!r} has no options in it, as it has in other rows")
    unpacked = {column: cells.str.get("stem"), "choices": cells.str.get("choices")}
    return replace(table, cells=table.cells.assign(**unpacked))


def _parse_inline_options(cell: object) -> object:
    """Convert "Stem (A) one (B) two" to a dict of `stem` and `choices`. Apply `parse_literal` to any other cell."""
    for labels in (ascii_uppercase, "123456789"):
        if isinstance(cell, str) and (match := re.fullmatch(rf"(?s)(.*)\s(\({labels[0]}\) .*)", cell)):
            _, *parts = re.split(rf"\s*\(([{labels}])\) ", match[2])
            if labels.startswith("".join(parts[::2])):
                return {"stem": match[1], "choices": {"label": parts[::2], "text": parts[1::2]}}
    return parse_literal(cell)


def _index_option_columns(table: SourceTable, excluded: Sequence[str]) -> list[tuple[int, str]]:
    """Return the sorted headers such as "B" or "option 2", each after its number, which is 0 for the letter A."""
    return sorted(
        (ord(match["letter"]) - ord("a") if match["letter"] else int(match["number"]), column)
        for column in table.cells
        if column not in excluded and (match := _OPTION_HEADER.fullmatch(normalize_name(column)))
    )


def _infer_option_columns(table: SourceTable, excluded: Sequence[str]) -> list[str]:
    """Return one column of lists, or the columns that are lettered from A or numbered from 0 or 1, in that order."""
    if list_columns := table.find_columns(*_LIST_COLUMNS):
        return [table.choose_column("options", list_columns)]
    indexed_columns = _index_option_columns(table, excluded)
    indices = [index for index, _ in indexed_columns]
    start = 1 if indices[:1] == [1] and indexed_columns[0][1][-1].isdigit() else 0
    if len(indices) < 2 or indices != list(range(start, start + len(indices))):
        raise ValueError(
            f"{table.name} has no consecutive option columns such as A, B, C; "
            f"set options to some of {', '.join(table.cells)}."
        )
    return [column for _, column in indexed_columns]


def _parse_row(table: SourceTable, line: int, cells: Sequence[object]) -> Choices:
    """Parse one row's option cells. A single cell must hold all of the options."""
    choices = parse_choices(cells[0] if len(cells) == 1 else cells)
    option_count = sum(map(bool, choices.texts))
    if option_count < 2 or len(choices.texts) > len(ascii_uppercase):
        raise table.create_error(
            line,
            f"a question needs 2 to 26 options, and this has {option_count}; give each option a column, or list them "
            'in one cell as ["fire", "ice"]',
        )
    return choices
