"""Read tables of labelled texts, or of labelled pairs of texts."""

from collections.abc import Sequence
from typing import Literal

import pandas as pd

from kit.data.numbers import is_mostly_numeric
from kit.data.tables import TOTAL_LABEL, Missing, Source, SourceTable, match_markers, normalize_labels

_PAIR_COLUMNS = (
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("text", "pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("question1", "question2"),
    ("question", "sentence"),
)
_TEXT_COLUMNS = ("text", "sentence", "biography", "bio", "hard_text", "review", "content", "tweet", "story")
_LABEL_COLUMNS = ("label", "labels", "gold_label")
_SCALE_COLUMNS = ("sentiment", "polarity", "stance")  # in which -1 is a class
_CLASS_COLUMNS = ("profession", "class", *_SCALE_COLUMNS)
_WEAK_CLASS_COLUMNS = ("category", "target")  # as often metadata, so they are the label only if nothing else could be


def read_labelled(
    source: Source,
    text: str | Sequence[str] | None = None,
    label: str | Literal[False] | None = None,
    *,
    missing: Missing = None,
) -> pd.DataFrame:
    """Read texts, or pairs of texts, and their class labels from a table.

    Args:
        source: A table, as for `read_table`.
        text: The column of texts, or two columns for pairs. By default, premise and hypothesis, sentence1 and
            sentence2, or text, or else the only column of distinct texts.
        label: The column of labels. By default, one called label or gold label, or else profession, class or
            sentiment. False means that the texts are unlabelled, as they are if there is no other column but ids.
        missing: The label, or a list of labels, that marks a text as unlabelled. By default these are "-", "#N/A" and
            "NaN", and also -1 unless that is part of a scale.

    Returns:
        Each row's `text`, its `pair` if it has two texts, its `label` as a string, and then the table's other columns.
        A blank or missing label is null, and labels that differ only in letter case are merged. `attrs["columns"]`
        maps `text`, `pair` and `label` to the table's headers.

    Example:
        >>> reviews = pd.DataFrame({"review": ["Cold soup.", "Good bread."], "class": ["negative", "positive"]})
        >>> kit.data.read_labelled(reviews)
                  text     label
        0   Cold soup.  negative
        1  Good bread.  positive
    """
    names = [text] if isinstance(text, str) else list(text or ())
    if len(names) > 2:
        raise ValueError(f"text must name one column or two, got text={text!r}.")
    table = SourceTable.read(source, names or _TEXT_COLUMNS)
    table = table.restore_first_row(label or None, *names, *_TEXT_COLUMNS, *_CLASS_COLUMNS).strip_cells()
    label = label and table.require_column(label)
    text_columns = list(map(table.require_column, names)) or _infer_text_columns(table, label or None)
    label = _infer_label_column(table, text_columns) if label is None else label
    headers = dict(zip(("text", "pair"), text_columns, strict=False))
    columns = {role: table.get_non_null_column(header).map(str) for role, header in headers.items()}
    columns["label"] = (
        _parse_labels(table, label, missing) if label else pd.Series(index=table.cells.index, dtype=object)
    )
    if TOTAL_LABEL.fullmatch(columns["text"].iloc[-1]) and columns["label"].eq(columns["label"].iloc[-1]).sum() == 1:
        raise table.create_error(table.cells.index[-1], "a total would be read as a class; delete that row")
    other_columns = table.cells.drop(columns=[*text_columns, label, "text", "pair", "label"], errors="ignore")
    rows = pd.DataFrame(columns).join(other_columns).reset_index(drop=True)
    rows.attrs = {"columns": headers | ({"label": label} if label else {})}
    return rows


def _infer_text_columns(table: SourceTable, label: str | None) -> list[str]:
    """Return the columns of a known pair, or else the one column that could be the text."""
    if pair := next((names for names in _PAIR_COLUMNS if all(map(table.find_column, names))), None):
        return table.find_columns(*pair)
    candidates = table.find_columns("text") or table.find_columns(*_TEXT_COLUMNS)
    label_columns = table.find_columns(*filter(None, [label]), *_LABEL_COLUMNS, *_CLASS_COLUMNS)
    # If no header is recognised, the header row may be the first text.
    if not candidates and (label_columns or not table.grid):
        candidates = table.list_distinct_text_columns(*label_columns)
    return [table.choose_column("text", candidates)]


def _infer_label_column(table: SourceTable, text_columns: Sequence[str]) -> str | None:
    """Return the one column that could be the label, or None if the table has only texts and ids."""
    other_columns = table.list_content_columns(*text_columns, "index")
    candidates = table.find_columns(*_LABEL_COLUMNS) or table.find_columns(*_CLASS_COLUMNS, *_WEAK_CLASS_COLUMNS)
    is_only_column = len(other_columns) == 1 and (candidates or other_columns[0].startswith("column "))
    if is_only_column or set(candidates) - set(table.find_columns(*_WEAK_CLASS_COLUMNS)):
        return table.choose_column("label", candidates or other_columns)
    if other_columns:
        raise ValueError(
            f"{table.name} has no column called label; set label to one of {', '.join(other_columns)}, "
            "or to False if the texts are unlabelled."
        )
    return None


def _parse_labels(table: SourceTable, column: str, missing: Missing) -> pd.Series:
    """Return the labels, with NaN for `missing`, or by default for the usual markers and a -1 outside a scale."""
    if (is_nested := table.cells[column].map(lambda cell: isinstance(cell, list | dict))).any():
        raise table.create_error(is_nested.idxmax(), f"{column!r} holds a list or a dict, but a text has one label")
    labels = normalize_labels(table.cells[column])
    if missing is None:
        # "NA" or "None" can name a class, but not among numbered classes.
        markers = ["-", "#N/A", "NaN", *(["NA", "n/a", "None", "null"] if is_mostly_numeric(labels) else [])]
        classes = set(labels.mask(match_markers(labels, markers)).dropna())
        is_scale = classes == {"-1", "1"} or "-2" in classes or column in table.find_columns(*_SCALE_COLUMNS)
        if not is_scale and {"-1", "0"} <= classes <= {"-1", "0", "1"}:
            raise table.create_error(
                labels.eq("-1").idxmax(),
                f"-1 in {column!r} could be a class or mark an unlabelled text; replace it with a class name or a "
                "blank, or set missing=[] for a class or missing=-1 for unlabelled",
            )
        missing = markers if is_scale else [*markers, "-1"]
    return labels.mask(match_markers(labels, missing))
