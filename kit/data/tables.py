"""A table of unconverted cells from any source, with its lookups, and the normalisation of cells and labels."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from kit.data import grids, headers
from kit.data.formats import read_rows
from kit.data.headers import normalize_name
from kit.data.numbers import is_mostly_numeric
from kit.data.sources import Source, check_cell_count

type Missing = str | float | Sequence[str | float] | None  # the user's own markers of a missing value

_PREVIEW_LENGTH = 80  # characters of a cell that `preview` shows
_DISTINCT_FRACTION = 0.9  # of the highest count of distinct values, below which a column holds categories
_INDEX_HEADER = re.compile(r"|Unnamed: 0|__index_level_\d+__")  # the headers that pandas gives its index
_ID_HEADER = re.compile(r"(?i)(?!.*(label|class))(.*[\W_]|.*(?-i:[a-z](?=[A-Z])))?([qu]?id|uuid|idx|ur[il]|link)")
TOTAL_LABEL = re.compile(r"(?i)(grand |sub)?(totals?|sum)\W*")  # of a spreadsheet's last row


@dataclass(frozen=True)
class SourceTable:
    """A table's unconverted cells, with lookups whose errors name the table and the line.

    Attributes:
        cells: The cells, indexed by line number. A text cell is exact, with its surrounding whitespace, and a blank
            cell is None.
        name: What error messages call the table, usually its file name.
        separator: The delimiter, if the table came from a CSV or TSV file.
        grid: Every row, with titles and the header, if the table came from delimited text or a workbook.
    """

    cells: pd.DataFrame
    name: str
    separator: str | None = None
    grid: headers.Grid | None = None

    @classmethod
    def read(cls, source: Source, single_column_names: Sequence[str] = ()) -> "SourceTable":
        """Read `source` as `read_table` does, with `single_column_names` as its `alone`."""
        name, records, grid, separator = read_rows(source, single_column_names)
        if grid:
            cells = _build_frame(*headers.split_header(grid, name, single_column_names), name)
        else:
            header = {key: key for record in records.values() for key in record}
            rows = grids.drop_blanks((line, record.items()) for line, record in records.items())
            cells = _build_frame(rows, header, name)
        if cells.empty:
            raise ValueError(f"{name} has no rows.")
        return cls(cells, name, separator, grid)

    def restore_first_row(self, *names: str | None) -> "SourceTable":
        """Return the table with all of its rows as data if it has no header, or else the table itself.

        A file has no header if none of `names` is among its columns, and its first row resembles the others. Its
        columns are then called "column 1", "column 2" and so on.

        Args:
            names: The headers that the reader knows, and those that the user gave. None is ignored.
        """
        known_names = [*filter(None, names), *headers.COMMON_HEADERS]
        # A known name that recurs in its column, such as the class "question", is data.
        titles = (title for title, cells in self.cells.items() if title not in cells.tolist())
        if not self.grid or headers.contains_name(titles, known_names):
            return self
        if not headers.is_header_missing(self.grid):
            words = self.cells.columns[0].split()
            if self.cells.shape[1] == 1 and len(words) > 1 and not headers.contains_name(words, known_names):
                raise ValueError(
                    f"{self.name} starts with {self.cells.columns[0]!r}, which could be a header or a text; "
                    "replace the header with 'text', or add that header row."
                )
            return self
        header = {index: f"column {index + 1}" for index in sorted(set().union(*self.grid.values()))}
        return replace(self, cells=_build_frame(self.grid, header, self.name), grid=None)

    def find_column(self, *names: str) -> str | None:
        """Return the header that matches the earliest of `names`, ignoring case, spaces and punctuation, or None."""
        for name in names:
            exact_matches = [column for column in self.cells if column == name]
            matches = exact_matches or [
                column for column in self.cells if normalize_name(column) == normalize_name(name)
            ]
            if len(matches) > 1:
                raise ValueError(f"{self.name} has {len(matches)} columns called {name!r}; rename all but one.")
            if matches:
                return str(matches[0])
        return None

    def find_columns(self, *names: str) -> list[str]:
        """Return every header that matches one of `names`, as `find_column` compares them."""
        return list(dict.fromkeys(filter(None, map(self.find_column, names))))

    def choose_column(self, parameter: str, candidates: Sequence[str]) -> str:
        """Return the only header in `candidates`, or else raise a `ValueError` that asks the user to set `parameter`.

        The usual call is `table.choose_column("question", table.find_columns("question", "stem"))`.
        """
        if len(candidates) != 1:
            raise ValueError(
                f"{self.name} has {len(candidates) or 'no'} columns that could be the {parameter}; "
                f"set {parameter} to one of {', '.join(candidates or self.cells)}."
                + (" If those are data, add a header row above them." if self.grid and not candidates else "")
            )
        return self.require_column(candidates[0])

    def list_content_columns(self, *excluded: str | None) -> list[str]:
        """Return the headers, apart from `excluded`, of the columns that are neither empty nor unique ids."""
        return [
            header
            for header, cells in self.cells.items()
            if header not in excluded and cells.notna().any()
            if not (_ID_HEADER.fullmatch(header) and cells.map(str).is_unique)
        ]

    def list_distinct_text_columns(self, *excluded: str | None) -> list[str]:
        """Return the content columns that could be names or texts: not numbers, and not categories that recur."""
        distinct_counts = {
            header: cells.dropna().map(str).nunique()
            for header, cells in self.cells[self.list_content_columns(*excluded)].items()
            if not is_mostly_numeric(cells)
        }
        threshold = _DISTINCT_FRACTION * max(distinct_counts.values(), default=0)
        return [header for header, count in distinct_counts.items() if count >= threshold]

    def strip_cells(self) -> "SourceTable":
        """Return a copy whose text cells have no surrounding whitespace."""
        cells = np.frompyfunc(lambda cell: cell.strip() if isinstance(cell, str) else cell, 1, 1)(self.cells.to_numpy())
        return replace(self, cells=pd.DataFrame(cells, self.cells.index, self.cells.columns, dtype=object, copy=False))

    def require_column(self, *names: str) -> str:
        """Return the header that `find_column` finds, and raise `ValueError` if there is none."""
        if (column := self.find_column(*names)) is None:
            raise ValueError(f"{self.name} has no column {names[0]!r}; its columns are {', '.join(self.cells)}.")
        return column

    def get_non_null_column(self, *names: str) -> pd.Series:
        """Return the cells of the column that `require_column` finds, and raise `ValueError` if any is blank."""
        cells = self.cells[self.require_column(*names)]
        if cells.hasnans:
            raise self.create_error(cells.isna().idxmax(), f"the column {cells.name!r} is empty")
        return cells

    def create_error(self, line: int, problem: str) -> ValueError:
        """Return an error whose message is the table's name, the `line` number, the `problem` and a full stop."""
        return ValueError(f"{self.name}, line {line}: {problem}.")


def read_table(source: Source, *, alone: Sequence[str] = ()) -> pd.DataFrame:
    """Read a table without converting its cells, so that a name such as "NA" or "911" remains a string.

    Args:
        source: A CSV, TSV, JSON, JSON Lines, xlsx, Parquet or Arrow file, which may be compressed (.gz, .bz2, .xz or
            .zip); the name of a bundled table; a DataFrame; or a `datasets.Dataset`.
        alone: The headers that a table of a single column may have. Only its header distinguishes such a column from
            a title, and its commas from separators. A row that has one of these is never taken for data.

    Returns:
        The non-empty rows, indexed by `line` number, with stripped texts and None for a blank cell.
        A file without a header has the columns "column 1", "column 2" and so on. `attrs` has the table's `name`, its
        `columns` as for `preview`, and its `separator`, which is None unless the file is delimited text.

    Example:
        >>> kit.data.read_table("negations").columns.tolist()
        ['premise', 'hypothesis', 'negated', 'label']
    """
    table = SourceTable.read(source, alone).restore_first_row(*alone).strip_cells()
    columns = {header: header for header in table.cells}
    table.cells.attrs = {"name": table.name, "separator": table.separator, "columns": columns}
    return table.cells


def preview(table: pd.DataFrame, row_count: int = 3) -> pd.DataFrame:
    """Show the first rows that a reader returned, and which of the source's columns it used.

    Args:
        table: A reader's result. Its `attrs["columns"]` maps each role to the source's header, or to a list of them.
        row_count: The number of rows to show.

    Returns:
        One column per role, whose title has the source's header in parentheses if that differs. Long cells are
        shortened.

    Example:
        >>> elements = pd.DataFrame({"Element": ["Helium", "Neon"], "Atomic number": [2, 10]})
        >>> kit.data.preview(kit.data.read_entities(elements))
          label (Element)  value (Atomic number)
        0          Helium                    2.0
        1            Neon                   10.0
    """
    titles = {}
    for role, used in table.attrs.get("columns", dict(zip(table, table, strict=True))).items():
        header = used if isinstance(used, str) else ", ".join(used)
        titles[role] = role if header == role else f"{role} ({header})"
    return table.head(row_count).filter(list(titles)).map(_shorten_cell).rename(columns=titles)


def normalize_cell(cell: object) -> str:
    """Return a cell as a spreadsheet displays it: on one line, in NFC form, with single spaces and no `.0`."""
    return " ".join(unicodedata.normalize("NFC", str(grids.convert_whole_float(cell)).replace("\0", "")).split())


def normalize_labels(cells: pd.Series) -> pd.Series:
    """Return cells as strings, or NaN if blank, with one spelling for each label.

    Spellings that differ only in case, character width or a final full stop become the most frequent of them, and
    "1.0" becomes "1".
    """
    labels = cells.dropna().map(_normalize_code).astype(object)
    by_rising_frequency = reversed(labels.value_counts().index)
    keys = {label: unicodedata.normalize("NFKC", label).casefold().removesuffix(".") for label in by_rising_frequency}
    spellings = {key: label for label, key in keys.items()}  # the last, which is the most frequent, is kept
    return labels.map(lambda label: spellings[keys[label]]).reindex(cells.index)


def match_markers(cells: pd.Series, markers: Missing) -> list[bool]:
    """Return whether each cell equals one of `markers`, in any letter case, and with -999 equal to "-999.0"."""
    keys = {_normalize_code(marker).casefold() for marker in pd.Series(markers, dtype=object)}
    return [bool(keys) and _normalize_code(cell).casefold() in keys for cell in cells]


def _normalize_code(cell: object) -> str:
    return re.sub(r"^(-?\d+)\.0+$", r"\1", normalize_cell(cell))


def _shorten_cell(cell: object) -> object:
    return f"{str(cell)[: _PREVIEW_LENGTH - 1]}…" if len(str(cell)) > _PREVIEW_LENGTH else cell


def _build_frame[Key](rows: dict[int, dict[Key, object]], header: Mapping[Key, object], name: str) -> pd.DataFrame:
    """Return the rows that have a cell in a column of `header`, with None for each blank cell.

    A pandas index becomes the column "index", unless it only numbers the rows.
    """
    titles = {key: str(title).strip() for key, title in header.items()}
    for key in [key for key, title in titles.items() if _INDEX_HEADER.fullmatch(title)]:
        if len(titles) > 1 and all(str(row.get(key)).isdecimal() for row in rows.values()):
            del titles[key]
        elif "index" not in titles.values():
            titles[key] = "index"
    column_indices = {key: index for index, key in enumerate(titles)}
    rows = {line: row for line, row in rows.items() if any(key in titles for key in row)}
    check_cell_count(rows.values(), len(titles), name)
    cells = np.empty((len(rows), len(titles)), dtype=object)  # initialised to None
    for row_cells, row in zip(cells, rows.values(), strict=True):
        for key in row.keys() & titles.keys():
            row_cells[column_indices[key]] = row[key]
    return pd.DataFrame(cells, pd.Index(list(rows), name="line"), list(titles.values()), dtype=object, copy=False)
