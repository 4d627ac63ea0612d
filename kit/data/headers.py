"""Tell the header of a CSV file or a sheet from its titles, its row of units and its data."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

from kit.data.numbers import is_mostly_numeric, is_number, parse_cell

type Grid = dict[int, dict[int, object]]  # non-blank cells, by line number and column index

COMMON_HEADERS = ("name", "label", "value", "text", "question", "answer", "premise")
HEADER_SEARCH_ROWS = 10  # non-empty rows in which a header is searched for by name

_SENTENCE = re.compile(r"(?s).{60,}|\S+ .*[.!?][\"”']?|.+[。！？]")
_UNIT_CAPTION = re.compile(r"(?i)units?:?|\(\D*\)|\[\D*\]")


def normalize_name(name: str) -> str:
    """Return a header or label for comparison: case-folded, without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def contains_name(cells: Iterable[object], names: Sequence[str]) -> bool:
    """Return whether one of `cells` equals one of `names`, as `normalize_name` compares them."""
    return not set(map(normalize_name, names)).isdisjoint(normalize_name(str(cell)) for cell in cells)


def split_header(grid: Grid, name: str, expected_names: Sequence[str]) -> tuple[Grid, dict[int, object]]:
    """Return the records below the header, and the header. A pandas index, which has no header, gets an empty one."""
    header_line = _find_header_line(grid, expected_names)
    header = grid[header_line]
    last_index = max(header)
    # Concatenated tables repeat their header.
    body = {line: row for line, row in grid.items() if line > header_line and row != header}
    for line, row in body.items():
        if max(row) > last_index:
            raise ValueError(
                f"{name}, line {line}: more cells than the header (line {header_line}); is a quote missing? "
                f"If column {max(row) + 1} holds a note outside the table, delete that cell."
            )
    if body and len(header) > 1 and _is_units_row(body[min(body)], body):
        del body[min(body)]
    index_header = {index: "" for index in range(min(header)) if all(index in row for row in body.values())}
    return body, index_header | header


def is_header_missing(grid: Grid) -> bool:
    """Return whether the row in the header's position is a record."""
    return _is_record(grid, _find_header_line(grid, ()))


def _find_header_line(grid: Grid, expected_names: Sequence[str]) -> int:
    """Return the first line that has an expected name, or else the usual number of cells. Lines above it are titles."""
    [(modal_width, _)] = Counter(map(len, grid.values())).most_common(1)
    names = [*expected_names, *(COMMON_HEADERS if modal_width > 1 else ())]
    # pandas writes no header for its index column, so the first cell may be the only blank one.
    index_width = int(0 in grid[max(grid)])
    full_line = next(line for line, row in grid.items() if len(row) + index_width * (min(row) == 1) >= modal_width)
    named_lines = (
        line
        for line, row in islice(grid.items(), HEADER_SEARCH_ROWS)
        if 2 * len(row) > modal_width and contains_name(row.values(), names)
        # A title can be as wide as the table. It is then directly above the header, or ends with an empty line.
        if line <= full_line + 1 or line - 1 not in grid or modal_width == 1
        if line <= full_line or not _is_record(grid, line)
    )
    return next(named_lines, full_line)


def _is_record(grid: Grid, line: int) -> bool:
    """Return whether a row has a number above numbers, a cell that recurs below it, or a sentence as its only cell."""
    row = grid[line]
    if all(str(cell) == str(position) for position, cell in enumerate(row.values())):
        return False  # pandas's default headers
    for index, cell in row.items():
        column = [other.get(index) for other_line, other in grid.items() if other_line > line and other != row]
        # A year is a usual header for a column of other numbers.
        is_year_header = _is_year(cell) and 2 * sum(map(_is_year, column)) <= len(column)
        if cell in column or (is_number(cell) and is_mostly_numeric(column) and not is_year_header):
            return True
    return len(row) == 1 and bool(_SENTENCE.fullmatch(str(cell)))


def _is_year(cell: object) -> bool:
    return 1000 <= (parse_cell(cell, ".") or 0) < 2100


def _is_units_row(row: dict[int, object], body: Grid) -> bool:
    """Return whether `row` has only text above columns of numbers, apart from captions such as "Unit" or "(text)"."""
    is_unit = [
        not is_number(cell) and is_mostly_numeric(other_row.get(index) for other_row in body.values())
        for index, cell in row.items()
    ]
    return any(is_unit) and all(
        unit or _UNIT_CAPTION.fullmatch(str(cell)) for unit, cell in zip(is_unit, row.values(), strict=True)
    )
