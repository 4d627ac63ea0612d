"""Read tables of named entities that have a numeric property."""

import re

import numpy as np
import pandas as pd

from kit.data.numbers import is_mostly_numeric, parse_cell
from kit.data.tables import TOTAL_LABEL, Missing, Source, SourceTable, match_markers, normalize_cell

_LABEL_COLUMNS = ("entity_label", "label", "name", "entity", "full_name")
_ANNOTATION_HEADER = re.compile(r"(?i)(?<![a-z])(code|symbol|abbr|abbreviation|ticker|iso\d?|notes?|description)\W*$")


def read_entities(
    path: Source,
    label: str | None = None,
    value: str | None = None,
    *,
    decimal: str | None = None,
    missing: Missing = (),
) -> pd.DataFrame:
    """Read each entity's name and one numeric property from a table.

    Args:
        path: A table, as for `read_table`.
        label: The column of names. By default, one called label, name or entity, or else the only column of distinct
            texts that are not ids, codes or notes. A pandas index counts as the column "index".
        value: The column of numbers or dates. By default, one called value, or else the only column of numbers.
        decimal: The decimal separator, "." or ",". It is needed only if the numbers are ambiguous.
        missing: Your own marker of a missing value, such as "Ancient" or -999, or a list of them.

    Returns:
        The `label` and `value` of every row. A blank value is NaN, and a date becomes its year. `attrs["columns"]`
        maps both to the table's headers, and `attrs["value"]` is the header of the value column.

    Example:
        >>> firms = pd.DataFrame({"firm": ["Acme", "Globex"], "revenue": ["$1,200,000", "950000"]})
        >>> kit.data.read_entities(firms)
            label      value
        0    Acme  1200000.0
        1  Globex   950000.0
    """
    return extract_entities(SourceTable.read(path), label, value, decimal, missing)[0]


def extract_entities(
    table: SourceTable,
    label: str | None = None,
    value: str | None = None,
    decimal: str | None = None,
    missing: Missing = (),
) -> tuple[pd.DataFrame, str]:
    """Return the `label` and `value` columns that `read_entities` describes, and the header of the value column."""
    table = table.restore_first_row(label, value, *_LABEL_COLUMNS)
    value = value and table.require_column(value)
    label = table.require_column(label) if label else _infer_label_column(table, value)
    value = value or _infer_value_column(table, label)
    labels = [None if cell is None else normalize_cell(cell) for cell in table.cells[label]]
    values = parse_numbers(table, value, decimal, missing)
    if TOTAL_LABEL.fullmatch(labels[-1] or "") and np.isclose(values.iloc[-1], values[:-1].sum(), rtol=1e-3):
        raise table.create_error(table.cells.index[-1], "a total would be read as an entity; delete that row")
    entities = pd.DataFrame({"label": pd.Series(labels, dtype=object), "value": values})
    entities.attrs = {"value": value, "columns": {"label": label, "value": value}}
    return entities, value


def parse_numbers(table: SourceTable, column: str, decimal: str | None = None, missing: Missing = ()) -> pd.Series:
    """Return a column's values, with NaN for a blank, the year for a date, and a negative number for a BC year.

    Without `decimal`, both decimal separators are tried, and the one that parses every cell is used. A cell that
    equals one of `missing`, in any letter case, is NaN.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got decimal={decimal!r}.")
    cells = table.cells[column].copy()
    cells[match_markers(cells, missing)] = None
    candidates = [[parse_cell(cell, separator) for cell in cells] for separator in decimal or ".,"]
    complete = [values for values in candidates if None not in values]
    if not complete:
        closest = min(candidates, key=lambda values: values.count(None))
        line = cells.index[closest.index(None)]
        raise table.create_error(
            line,
            f"{cells[line]!r:.40} in {column!r} is not a number within ±1e308 written like the others, "
            f"a year, or a date with a full year; if it marks a missing value, pass missing={cells[line]!r:.40}",
        )
    ambiguous_lines = (
        line
        for line, with_point, with_comma in zip(cells.index, complete[0], complete[-1], strict=True)
        if with_point != with_comma and pd.notna(with_point)
    )
    # 1.234 is a decimal only in a comma-separated file, which locales with a decimal comma do not write.
    if (line := next(ambiguous_lines, None)) is not None and ("," in cells[line] or table.separator != ","):
        raise table.create_error(
            line, f"{cells[line]!r} in {column!r} could hold thousands or decimals; pass decimal='.' or decimal=','"
        )
    return pd.Series(complete[0], dtype=float)


def _infer_label_column(table: SourceTable, value: str | None) -> str:
    """Return the only column with a header for names, or else the only column of distinct texts."""
    annotations = filter(_ANNOTATION_HEADER.search, table.cells)
    text_columns = table.list_distinct_text_columns(value, *annotations) or table.list_distinct_text_columns(value)
    named_columns = [header for header in table.find_columns(*_LABEL_COLUMNS) if header != value]
    # "label" is also the usual header of a category.
    if not named_columns or (named_columns == table.find_columns("label") and named_columns[0] not in text_columns):
        return table.choose_column("label", named_columns + text_columns)
    return table.choose_column("label", named_columns + [header for header in text_columns if header == "index"])


def _infer_value_column(table: SourceTable, label: str) -> str:
    """Return the column called value, or else the only column of numbers that are not ids."""
    other_columns = table.list_content_columns(label)
    numeric_columns = [header for header in other_columns if is_mostly_numeric(table.cells[header])]
    value = table.choose_column("value", table.find_columns("value") or numeric_columns or other_columns)
    if table.grid and parse_cell(value, ".") is not None and not table.find_columns(*_LABEL_COLUMNS, "index", "0"):
        raise ValueError(
            f"{table.name} starts with {label!r} and {value!r}, which could be headers or an entity; "
            f"set value={value!r} if they are headers, or else add a header row."
        )
    return value
