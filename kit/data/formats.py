"""Read the rows of a file in any supported format, of a DataFrame, or of a `datasets.Dataset`."""

import itertools
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence, ValuesView
from types import UnionType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from kit.data import grids, headers, sources
from kit.store import JSONObject

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset

type Records = dict[int, dict[str, object]]  # by line number, or by position from 1 in a format without lines

_UNSUPPORTED_SUFFIX = re.compile(
    r"\.(xls|xlsb|ods|numbers|pkl|pickle|joblib|pt|np[yz]|h5|hdf5?|orc|avro|dta|sav|rds|rdata|sqlite3?|db"
    r"|pdf|docx?|html?|xml|ya?ml|tar|tgz|7z|rar|zst)"
)
_JSON_START = re.compile(rb'(?:\xef\xbb\xbf)?[\s\[]*+\{\s*+"')  # recognises JSON under a suffix such as .txt
_JSON_LINES_START = re.compile(r"\s*+\{[^\n]*\}[ \t]*+\n\s*+\{")
_WRAPPER_KEYS = ("data", "records", "rows", "items", "examples", "questions", "train", "validation", "dev", "test")


class Rows(NamedTuple):
    """A source's rows: `records` if the format names its fields, or else a `grid` that may include a header."""

    name: str
    records: Records
    grid: headers.Grid | None = None
    separator: str | None = None


def read_rows(source: sources.Source, expected_names: Sequence[str] = ()) -> Rows:
    """Read `source`. `expected_names` are headers by which a separator or a sheet can be recognised."""
    if isinstance(source, pd.DataFrame):
        return Rows("The DataFrame", _convert_frame(source, "The DataFrame"))
    if not isinstance(source, str | os.PathLike):
        return Rows("The Dataset", _convert_dataset(source))
    file = sources.read_file(sources.resolve_file(source))
    if _UNSUPPORTED_SUFFIX.fullmatch(file.suffix):
        raise ValueError(
            f"{file.name} is in the {file.suffix} format, which is not supported; "
            "save the table as CSV, .xlsx, JSON or Parquet, or load it yourself and pass a DataFrame."
        )
    if file.suffix in (".xlsx", ".xlsm"):
        return Rows(file.name, {}, grids.read_workbook(file, expected_names))
    if file.suffix in (".parquet", ".pq", ".arrow", ".feather"):
        return Rows(file.name, _read_arrow(file))
    if file.suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(file.data):
        return _read_json(file)
    return Rows(file.name, {}, *grids.read_delimited(file, expected_names))


def _read_json(file: sources.FileContent) -> Rows:
    content = file.decode()
    is_lines = file.suffix in (".jsonl", ".ndjson") and not content.lstrip().startswith("[")
    if is_lines or _JSON_LINES_START.match(content):
        return Rows(file.name, sources.parse_json_lines(content, file.name))
    document = sources.parse_json(content, file.name)
    items = _unwrap_json(document, file.name) if isinstance(document, dict) else document
    if isinstance(items, pd.DataFrame):
        return Rows(file.name, _convert_frame(items, file.name))
    if not isinstance(items, list):
        raise ValueError(f"{file.name} holds one JSON value; a table needs a list of records, or a dict of columns.")
    sources.check_row_count(len(items), file.name)
    if _are_all(items, list):
        return Rows(file.name, {}, grids.drop_blanks(enumerate(map(enumerate, items), 1)))
    return Rows(file.name, dict(enumerate((item if isinstance(item, dict) else {"text": item} for item in items), 1)))


def _unwrap_json(document: JSONObject, name: str) -> object:
    """Return the list of rows or the DataFrame that a JSON object holds, in one of pandas's orients or under a key."""
    values = document.values()
    wrapped = {key: rows for key in _WRAPPER_KEYS if _are_all(rows := document.get(key), dict | list)}
    if len(wrapped) > 1:
        raise ValueError(f"{name} holds several tables ({', '.join(wrapped)}); save one in a file of its own.")
    if "data" in wrapped and "columns" in document:  # orient="split"
        return pd.DataFrame(document["data"], document.get("index"), document["columns"], dtype=object)
    if _are_all(wrapped.get("data"), dict) and "pandas_version" in str(document.get("schema")):  # orient="table"
        frame = pd.DataFrame(document["data"], dtype=object)
        return frame.set_index("index").rename_axis(None) if "index" in frame else frame
    if wrapped:
        return next(iter(wrapped.values()))
    if _are_all(values, dict):
        return _build_oriented_frame(document, name)
    if _are_all(values, int | float | None):  # a Series
        return pd.DataFrame({"value": document}, dtype=object)
    if not _are_all(values, list) or _are_all(document.get("messages"), dict):
        return [document]  # JSON Lines of one line
    if len({len(column) for column in values}) > 1:
        raise ValueError(f"{name} has columns of different lengths ({', '.join(document)}).")
    return pd.DataFrame(document, dtype=object)


def _are_all(items: object, kind: type | UnionType) -> bool:
    return isinstance(items, list | ValuesView) and bool(items) and all(isinstance(item, kind) for item in items)


def _build_oriented_frame(document: JSONObject, name: str) -> pd.DataFrame:
    """Read a dict of dicts, whose outer keys are the columns (orient="columns") or the rows (orient="index").

    The rows are the axis with numbered keys, or else the one that gives each column one type, or else the longer one.
    """
    sources.check_cell_count(document.values(), len(set().union(*document.values())), name)

    def score_frame(frame: pd.DataFrame) -> tuple[bool, bool, int]:
        is_uniform = all(
            len({isinstance(cell, str) for cell in cells if cell is not None}) < 2 for cells in frame.to_numpy().T
        )
        return all(map(str.isdecimal, frame.index)), is_uniform, len(frame)

    frame = pd.DataFrame(list(document.values()), list(document), dtype=object)
    frame = frame.where(frame.notna(), None)
    return max(frame.T, frame, key=score_frame)


def _convert_frame(frame: pd.DataFrame, name: str) -> Records:
    """Return the rows, with the index as a column unless it numbers them, and with plain lists in place of arrays."""
    sources.check_row_count(len(frame), name)
    levels = {
        f"__index_level_{position}__" if level is None else str(level): frame.index.get_level_values(position)
        for position, level in enumerate(frame.index.names)
        if level is None or level not in frame.columns
        if level is not None or not frame.index.get_level_values(position).astype(str).str.isdecimal().all()
    }
    keys = [*levels, *map(str, frame.columns)]
    if len(set(keys)) < len(keys):
        raise ValueError(f"{name} has several columns of the same name ({', '.join(keys)}); rename all but one.")
    columns = [*levels.values(), *(cells for _, cells in frame.items())]
    return _zip_columns(keys, [map(_convert_to_plain, cells) for cells in columns])


def _convert_to_plain(cell: object) -> object:
    if isinstance(cell, np.ndarray | np.number | np.bool_):
        cell = cell.tolist()
    if isinstance(cell, dict):
        return {key: _convert_to_plain(value) for key, value in cell.items()}
    return list(map(_convert_to_plain, cell)) if isinstance(cell, list | tuple) else cell


def _zip_columns(keys: Collection[str], columns: Iterable[Iterable[object]]) -> Records:
    return {line: dict(zip(keys, cells, strict=True)) for line, cells in enumerate(zip(*columns, strict=True), 1)}


def _convert_dataset(dataset: "Dataset") -> Records:
    """Convert a `datasets.Dataset`, which is recognised by its attributes because the package is optional."""
    if not hasattr(dataset, "num_rows") or isinstance(dataset, Mapping):
        splits = f", such as source[{next(iter(dataset), 'train')!r}]" if hasattr(dataset, "num_rows") else ""
        raise ValueError(
            f"A {type(dataset).__name__} is not a table; pass a path, a DataFrame or one datasets.Dataset{splits}."
        )
    table = dataset.with_format("arrow")[:]
    return _convert_arrow(table.replace_schema_metadata(dataset.features.arrow_schema.metadata), "The Dataset")


def _read_arrow(file: sources.FileContent) -> Records:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        if file.suffix in (".parquet", ".pq"):
            reader = parquet.ParquetFile(pa.BufferReader(file.data))
            sources.check_row_count(reader.metadata.num_rows, file.name)
            # Batches are measured one at a time, because the metadata omits the size of repeated values.
            for byte_count in itertools.accumulate(batch.nbytes for batch in reader.iter_batches(batch_size=1024)):
                sources.check_byte_count(byte_count, f"{file.name}, once unpacked,")
            return _convert_arrow(reader.read(), file.name)
        # pandas writes Arrow's file format, and `datasets` its stream format.
        open_reader = pa.ipc.open_file if file.data.startswith(b"ARROW1") else pa.ipc.open_stream
        return _convert_arrow(open_reader(file.data).read_all(), file.name)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{file.name} is damaged, or is not a Parquet or Arrow file ({error}).") from None


def _convert_arrow(table: "pa.Table", name: str) -> Records:
    """Return the rows, with a `ClassLabel` of `datasets` as its name, or as None if it is negative (unlabelled)."""
    sources.check_row_count(table.num_rows, name)
    sources.check_byte_count(table.nbytes, f"{name}, once unpacked,")
    columns = table.to_pydict()
    metadata = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    for key, feature in metadata.get("info", {}).get("features", {}).items():
        if key in columns and "names" in feature and feature.get("_type") == "ClassLabel":
            columns[key] = map(dict(enumerate(feature["names"])).get, columns[key])
    return _zip_columns(columns, columns.values())
