"""Read the cells of delimited text or of a workbook, before any row is known to be the header."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import dropwhile
from typing import TYPE_CHECKING

import pandas as pd

from kit.data.headers import COMMON_HEADERS, HEADER_SEARCH_ROWS, Grid, contains_name
from kit.data.sources import FileContent, check_byte_count, check_row_count

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

_SEPARATORS = "\t;,|"
_UNUSED_SEPARATOR = "\x1f"  # occurs in no text, so that each line is one cell
_SAMPLE_LENGTH = 50_000  # characters from which the separator is detected
_SEPARATOR_SEARCH_ROWS = 5  # non-empty rows in which a single column's header is searched for
_UNPAIRED_QUOTE = re.compile(r'(?m)(?:^|\t) *+"(?!(?:[^"\t\n]|"")*+"(?:\t|$))')  # opens a TSV cell, but does not end it


def drop_blanks[Key](rows: Iterable[tuple[int, Iterable[tuple[Key, object]]]]) -> dict[int, dict[Key, object]]:
    """Collect the (key, cell) pairs of each (line, pairs) in `rows`, without blank cells and blank rows."""
    return {line: cells for line, pairs in rows if (cells := {key: cell for key, cell in pairs if not _is_blank(cell)})}


def convert_whole_float(cell: object) -> object:
    """Return a float that has no fractional part as an int, and any other cell unchanged."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def read_workbook(file: FileContent, expected_names: Sequence[str]) -> Grid:
    """Read the only visible sheet that holds a table."""
    import openpyxl

    stream = io.BytesIO(file.data)
    try:
        with zipfile.ZipFile(stream) as archive:
            check_byte_count(sum(member.file_size for member in archive.infolist()), f"{file.name}, once unpacked,")
        with closing(openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)) as workbook:
            sheets = {
                sheet.title: grid
                for sheet in workbook.worksheets
                if sheet.sheet_state == "visible" and (grid := drop_blanks(_stream_sheet_rows(sheet, file.name)))
            }
    except (zipfile.BadZipFile, KeyError):
        raise ValueError(f"{file.name} is damaged or encrypted, or is not an .xlsx workbook.") from None
    sheets = {title: grid for title, grid in sheets.items() if _is_table(grid, expected_names)} or sheets
    if len(sheets) > 1:
        raise ValueError(
            f"{file.name} has tables on several sheets ({', '.join(sheets)}); hide all but one, or pass a DataFrame."
        )
    return next(iter(sheets.values()), {})


def read_delimited(file: FileContent, expected_names: Sequence[str]) -> tuple[Grid, str]:
    """Return each row under the number of the line on which it starts, and the separator."""
    content = file.decode()
    check_row_count(content.count("\n"), file.name)
    separator = _detect_separator(content[:_SAMPLE_LENGTH].split("\n"), expected_names)
    quote = None if separator == "\t" and _has_literal_quotes(content) else '"'
    reader = csv.reader(io.StringIO(content), delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True)
    grid: Grid = {}
    line = 1
    try:
        for row in reader:
            if row not in (["```"], ["```csv"], ["```tsv"]):  # a Markdown code fence
                grid |= drop_blanks([(line, enumerate(row))])
            line = reader.line_num + 1
    except csv.Error as error:
        other_cause = ", or a cell is too long for CSV and needs JSON Lines" if "limit" in str(error) else ""
        raise ValueError(f"{file.name}, line {line}: a quotation mark is misplaced{other_cause} ({error}).") from None
    return grid, separator


def _is_blank(cell: object) -> bool:
    return not cell.strip() if isinstance(cell, str) else pd.api.types.is_scalar(cell) and pd.isna(cell)


def _stream_sheet_rows(sheet: "ReadOnlyWorksheet", name: str) -> Iterator[tuple[int, list[tuple[int, object]]]]:
    """Yield each row's number and (column index, value) pairs, without empty cells and errors such as #N/A."""
    sheet.reset_dimensions()  # the declared size may be wrong, and every row would be padded to it
    for line, row in enumerate(sheet.rows, 1):
        check_row_count(line, name)
        values = [(cell.column - 1, cell.value) for cell in row if cell.value is not None and cell.data_type != "e"]
        yield line, [(index, convert_whole_float(value)) for index, value in values]


def _is_table(grid: Grid, expected_names: Sequence[str]) -> bool:
    """Return False for a cover note: one row, or a few rows of one cell without an expected header."""
    return len(grid) > HEADER_SEARCH_ROWS or (
        len(grid) > 1
        and any(
            len(row) > 1 or contains_name(row.values(), [*expected_names, *COMMON_HEADERS]) for row in grid.values()
        )
    )


def _has_literal_quotes(content: str) -> bool:
    """Return whether TSV is unquoted: its lines have equal numbers of cells, yet a quotation mark is unpaired."""
    lines = dropwhile(lambda line: "\t" not in line, content.split("\n"))
    return len({line.count("\t") for line in lines if line.strip()}) == 1 and bool(_UNPAIRED_QUOTE.search(content))


def _detect_separator(lines: Sequence[str], expected_names: Sequence[str]) -> str:
    """Return the separator that isolates an expected header, or else that gives the most rows of equal width."""
    names = [*expected_names, *COMMON_HEADERS]

    def score_separator(separator: str) -> tuple[bool, int]:
        quote = None if separator == "\t" else '"'  # TSV may have literal quotation marks
        rows = [row for row in csv.reader(lines, delimiter=separator, quotechar=quote) if len(row) > 1]
        return contains_name(next(iter(rows), ()), names), max(Counter(map(len, rows)).values(), default=0)

    first_rows = [re.split(f"[{_SEPARATORS}]", line) for line in lines if line.strip()][:_SEPARATOR_SEARCH_ROWS]
    header_widths = {len(row) for row in first_rows if contains_name(row, names)}
    return _UNUSED_SEPARATOR if header_widths == {1} else max(_SEPARATORS, key=score_separator)
