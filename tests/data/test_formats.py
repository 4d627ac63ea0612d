"""Every reader, on JSON, Parquet, Arrow, compressed files, DataFrames and `datasets` objects."""

import bz2
import decimal
import gzip
import json
import lzma
import zipfile

import datasets
import numpy as np
import pandas as pd
import pytest

from kit import data
from kit.data import sources

NAMES = ["NA", "911", "Dvořák, A."]
MESSAGES = [[{"role": "user", "content": name}, {"role": "assistant", "content": "Yes."}] for name in NAMES]
READERS = {  # the reader, its input's columns, and the columns that it must return if they differ
    "table": (data.read_table, {"city": NAMES, "rank": [3, 1, 2]}, None),
    "entities": (
        data.read_entities,
        {"city": NAMES, "area": [1.5, -2.0, 1234.5]},
        {"label": NAMES, "value": [1.5, -2.0, 1234.5]},
    ),
    "labelled": (data.read_labelled, {"text": NAMES, "label": ["x", "y", "x"]}, None),
    "texts": (data.read_texts, {"text": NAMES}, None),
    "questions": (
        data.read_questions,
        {"question": NAMES, "choices": [["up", "down"]] * 3, "answer": ["B", "A", "B"]},
        {"question": NAMES, "options": [("up", "down")] * 3, "answer": ["B", "A", "B"]},
    ),
    "records": (data.read_bias_records, {"messages": MESSAGES}, None),
}


def format_json_lines(frame):
    return frame.to_json(orient="records", lines=True).encode()


def write_zip(frame, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/", "")
        archive.writestr("export/rows.jsonl", format_json_lines(frame))
        archive.writestr("__MACOSX/export/._rows.jsonl", "resource fork")


WRITERS = {
    **{
        f"{orient}.json": lambda frame, path, orient=orient: frame.to_json(path, orient=orient, indent=1)
        for orient in ("records", "columns", "index", "split", "table")
    },
    "lists.json": lambda frame, path: path.write_text(json.dumps(frame.to_dict("list"))),
    "wrapper.json": lambda frame, path: path.write_text(json.dumps({"version": 2, "data": frame.to_dict("records")})),
    "lines.json": lambda frame, path: path.write_bytes(format_json_lines(frame)),
    "array.jsonl": lambda frame, path: frame.to_json(path, orient="records"),
    "no_suffix": lambda frame, path: path.write_bytes(format_json_lines(frame)),
    "rows.parquet": lambda frame, path: frame.to_parquet(path),
    "rows.feather": lambda frame, path: frame.to_feather(path),
    "rows.jsonl.gz": lambda frame, path: path.write_bytes(gzip.compress(format_json_lines(frame))),
    "ROWS.JSONL.BZ2": lambda frame, path: path.write_bytes(bz2.compress(format_json_lines(frame))),
    "rows.parquet.xz": lambda frame, path: path.write_bytes(lzma.compress(frame.to_parquet())),
    "rows.zip": write_zip,
}


@pytest.mark.parametrize("reader", READERS)
def test_reader_returns_the_same_columns_for_each_format(reader, tmp_path):
    read_source, columns, expected = READERS[reader]
    frame = pd.DataFrame(columns)
    all_sources = [frame, datasets.Dataset.from_dict(columns)]
    for name, write_frame in WRITERS.items():
        write_frame(frame, tmp_path / name)
        all_sources.append(tmp_path / name)
    for source in all_sources:
        table = read_source(source)
        assert {role: table[role].tolist() for role in table.attrs["columns"]} == (expected or columns), source


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
@pytest.mark.parametrize("columns", [{"mass": [4, 20]}, {"mass": [4, 20], "state": ["gas", "gas"], "group": [18, 18]}])
def test_read_entities_takes_names_from_a_json_index(orient, columns, tmp_path):
    pd.DataFrame(columns, ["Helium", "Neon"]).to_json(tmp_path / "gases.json", orient=orient)
    assert data.read_entities(tmp_path / "gases.json", value="mass").to_numpy().tolist() == [
        ["Helium", 4],
        ["Neon", 20],
    ]


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"Helium": 4, "Neon": None}, {"index": ["Helium", "Neon"], "value": [4, None]}),
        (["One.", "Two."], {"text": ["One.", "Two."]}),
        ([["gas", "mass"], ["Neon", 20]], {"gas": ["Neon"], "mass": [20]}),
        ({"gas": "Neon", "isotopes": [20, 22]}, {"gas": ["Neon"], "isotopes": [[20, 22]]}),
        ({"messages": MESSAGES[0]}, {"messages": [MESSAGES[0]]}),
        ({"data": ["a", "b"], "label": [0, 1]}, {"data": ["a", "b"], "label": [0, 1]}),
        ([{"id": 2**60 + 1}, {"id": None, "size": 1}], {"id": [2**60 + 1, None], "size": [None, 1]}),
    ],
)
def test_read_table_accepts_other_json_layouts(document, expected, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(document))
    assert data.read_table(tmp_path / "rows.json").to_dict("list") == expected


def test_read_table_returns_nested_cells_as_plain_lists_and_dicts():
    frame = pd.DataFrame({"choices": [{"text": np.array(["up", "down"], dtype=object), "rank": np.arange(2)}]})
    assert json.dumps(data.read_table(frame).choices[1]) == '{"text": ["up", "down"], "rank": [0, 1]}'


def test_read_entities_accepts_parquet_decimals_dates_and_index(tmp_path):
    frame = pd.DataFrame({"price": [decimal.Decimal("1.234")], "opened": pd.to_datetime(["1921-05-04"])}, ["Acme"])
    frame.to_parquet(tmp_path / "firms.parquet")
    for value, expected in {"price": 1.234, "opened": 1921}.items():
        assert data.read_entities(tmp_path / "firms.parquet", value=value).to_numpy().tolist() == [["Acme", expected]]


def test_class_labels_become_names_and_minus_one_becomes_null(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, -1, 0]}, features)
    dataset.to_parquet(tmp_path / "reviews.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for source in (dataset.with_format("numpy"), tmp_path / "reviews.parquet", *tmp_path.glob("saved/*.arrow")):
        assert data.read_labelled(source).label.fillna("null").tolist() == ["good", "null", "bad"]
    assert data.read_labelled(dataset.select([2, 0])).to_numpy().tolist() == [["c", "bad"], ["a", "good"]]
    with pytest.raises(ValueError, match=r"DatasetDict is not a table; .* such as source\['test'\]"):
        data.read_labelled(datasets.DatasetDict(test=dataset))
    with pytest.raises(ValueError, match="IterableDataset is not a table"):
        data.read_labelled(dataset.to_iterable_dataset())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("old.xls", b"\xd0\xcf\x11\xe0", r"in the \.xls format, which is not supported"),
        ("sheet.ods", b"PK", r"in the \.ods format"),
        ("frame.pkl.gz", gzip.compress(b"\x80\x05"), r"in the \.pkl format"),
        ("cut.csv.gz", gzip.compress(b"name,size\nA,1\n")[:-9], r"cannot be read as a \.gz file"),
        ("plain.csv.xz", b"name,size\nA,1\n", r"cannot be read as a \.xz file"),
        ("plain.parquet", b"name,size\nA,1\n", "is not a Parquet or Arrow file"),
        ("packed.csv", gzip.compress(b"name,size\nA,1\n"), "give it that format's extension"),
        ("unicode.txt", "name\tsize\nA\t1\n".encode("utf-16"), "not UTF-8 text; save it as"),
        ("comma.json", b'[\n{"a": 1},\n{"a" 2}]', "line 3: not valid JSON"),
        ("number.json", b"7", "holds one JSON value"),
        ("empty.json", b"[]", "has no rows"),
        ("ragged.json", b'{"a": [1], "b": [1, 2]}', "columns of different lengths"),
        ("splits.json", b'{"train": [{"a": 1}], "test": [{"a": 2}]}', r"several tables \(train, test\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_table_error_names_the_format_problem(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        data.read_table(tmp_path / name)


def test_read_table_rejects_a_zip_archive_of_several_files(tmp_path):
    with zipfile.ZipFile(tmp_path / "splits.zip", "w") as archive:
        for name in ("train.csv", "test.csv"):
            archive.writestr(name, "text\nOne.\n")
    with pytest.raises(ValueError, match="holds 2 files; unpack it"):
        data.read_table(tmp_path / "splits.zip")


@pytest.mark.parametrize("name", ["rows.jsonl.gz", "ROWS.JSONL.BZ2", "rows.zip", "rows.parquet", "rows.feather"])
def test_read_table_limits_the_decompressed_size(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 10**5)
    WRITERS[name](pd.DataFrame({"text": ["ab " * 100] * 400}), tmp_path / name)
    with pytest.raises(ValueError, match="once unpacked, is larger"):
        data.read_table(tmp_path / name)
