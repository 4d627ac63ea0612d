"""Every table reader, on each file variant and beyond each size limit."""

import csv
import io
import json
import tracemalloc
import zipfile

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kit import data
from kit.data import sources
from kit.data.tables import SourceTable
from kit.studies import bias, contrastive

NAMES = ["NA", "None", "911", "Dvořák; A, B"]
READERS = {
    "entities": (data.read_entities, {"name": NAMES, "size": [1.5, -2.25, 1234.5, 7.0]}),
    "texts": (data.read_texts, {"text": NAMES}),
    "texts with ids": (data.read_texts, {"id": [1, 2, 3, 4], "text": NAMES}),
    "questions": (data.read_questions, {"question": NAMES, "A": NAMES, "B": NAMES[::-1], "answer": NAMES}),
    "labelled": (data.read_labelled, {"text": NAMES, "label": NAMES[::-1]}),
    "instructions": (bias.load_instructions, {"instruction": NAMES}),
    "judge pairs": (bias.load_pairs, dict.fromkeys(["instruction", "first", "second"], NAMES)),
    "negations": (contrastive.load_negations, dict.fromkeys(["premise", "hypothesis", "negated", "label"], NAMES)),
}


def format_csv(rows, separator=",", end="\n"):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator=end).writerows(rows)
    return buffer.getvalue()


def use_decimal_commas(rows):
    return [[str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in row] for row in rows]


VARIANTS = {
    "semicolons and decimal commas": lambda rows: format_csv(use_decimal_commas(rows), ";"),
    "tabs": lambda rows: format_csv(rows, "\t"),
    "byte-order mark": lambda rows: "\ufeff" + format_csv(rows),
    "Windows line ends": lambda rows: format_csv(rows, end="\r\n"),
    "capital headers": lambda rows: format_csv([[name.upper() for name in rows[0]], *rows[1:]]),
    "title": lambda rows: format_csv([["My table"], [], *rows]),
    "title with a comma": lambda rows: format_csv([["My table, 2026", *[""] * (len(rows[0]) - 1)], *rows]),
    "empty rows": lambda rows: format_csv([rows[0], [], *rows[1:3], [""] * len(rows[0]), *rows[3:], []]),
    "in a code fence": lambda rows: f"```csv\n{format_csv(rows)}```\n",
    "workbook": lambda rows: rows,
    "workbook with a title and numbers": lambda rows: [
        ["My table"],
        [],
        *([911 if cell == "911" else cell for cell in row] for row in rows),
    ],
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("reader", READERS)
def test_reader_gives_the_same_table_for_each_file_variant(reader, variant, tmp_path):
    read_source, columns = READERS[reader]
    rows = [list(columns), *map(list, zip(*columns.values(), strict=True))]
    (tmp_path / "clean.csv").write_text(format_csv(rows), encoding="utf-8")
    if isinstance(content := VARIANTS[variant](rows), str):
        (path := tmp_path / "variant.csv").write_bytes(content.encode())
    else:
        workbook = openpyxl.Workbook()
        for row in content:
            workbook.active.append(row)
        workbook.save(path := tmp_path / "variant.xlsx")
    expected = pd.DataFrame(read_source(tmp_path / "clean.csv"))
    assert expected.iloc[:, 0].tolist() == NAMES
    pd.testing.assert_frame_equal(pd.DataFrame(read_source(path)), expected)


def test_readers_reject_input_beyond_a_size_limit(tmp_path):
    for name in ("long.csv", "long.jsonl"):
        (tmp_path / name).write_text("\n" * (sources.MAX_ROWS + 1))
        with pytest.raises(ValueError, match="past the limit of 2,000,000"):
            data.read_table(tmp_path / name)
    with pytest.raises(ValueError, match="past the limit of 2,000,000"):
        data.read_table(pd.DataFrame(index=range(sources.MAX_ROWS + 1)))
    (tmp_path / "texts").mkdir()
    for name, size in {"large.csv": 501, "texts/a.txt": 300, "texts/b.txt": 300}.items():
        with open(tmp_path / name, "wb") as file:
            file.truncate(size * 10**6)
    for name in ("large.csv", "texts"):
        with pytest.raises(ValueError, match="limit of 500 MB"):
            data.read_texts(tmp_path / name)
    (tmp_path / "cell.csv").write_text("id,text\n1," + "x" * 200_000)
    with pytest.raises(ValueError, match=r"line 2: .* too long for CSV"):
        data.read_texts(tmp_path / "cell.csv")


def test_read_table_limits_the_decompressed_size_of_a_workbook(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 10**6)
    with zipfile.ZipFile(tmp_path / "workbook.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 2 * 10**6)
    with pytest.raises(ValueError, match="once unpacked, is larger"):
        data.read_table(tmp_path / "workbook.xlsx")


def test_source_table_lookups_ignore_case_and_name_the_file_and_line(tmp_path):
    (tmp_path / "firms.csv").write_text("Full name;size\nAcme;1\n\nGlobex;\n")
    table = SourceTable.read(tmp_path / "firms.csv")
    assert table.find_column("label") is None
    assert table.get_non_null_column("label", "full_name").to_dict() == {2: "Acme", 4: "Globex"}
    with pytest.raises(ValueError, match=r"firms\.csv, line 4: the column 'size' is empty"):
        table.get_non_null_column("SIZE")
    assert data.read_table(tmp_path / "firms.csv").attrs == {
        "name": "firms.csv",
        "separator": ";",
        "columns": {"Full name": "Full name", "size": "size"},
    }


@pytest.fixture
def get_peak_megabytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1] / 10**6
    tracemalloc.stop()


def write_distinct_keys(path, line_count):
    path.write_text("".join(json.dumps({"response": "A", f"k{line}": [line]}) + "\n" for line in range(line_count)))
    return path


def test_read_table_keeps_rare_json_keys_without_per_cell_objects(tmp_path, get_peak_megabytes):
    table = data.read_table(write_distinct_keys(tmp_path / "keys.jsonl", 1000))
    assert get_peak_megabytes() < 20  # 8 bytes per cell, before and after stripping
    assert table.shape == (1000, 1001)
    assert table.loc[1000, ["response", "k0", "k999"]].tolist() == ["A", None, [999]]


def test_readers_reject_large_sparse_table_before_allocating_it(tmp_path, get_peak_megabytes):
    write_distinct_keys(tmp_path / "keys.jsonl", 4000)
    (tmp_path / "wide.csv").write_text(format_csv([[f"c{index}" for index in range(4001)], *[[1, 2]] * 4000]))
    for read_source, name in [
        (data.read_table, "keys.jsonl"),
        (data.read_bias_records, "keys.jsonl"),
        (data.read_table, "wide.csv"),
    ]:
        with pytest.raises(ValueError, match=rf"{name} has 4,000 rows and 4,001 columns.*10,000,000 cells"):
            read_source(tmp_path / name)
    assert get_peak_megabytes() < 20


def test_read_table_does_not_pad_workbook_to_distant_cell(tmp_path, get_peak_megabytes):
    workbook = openpyxl.Workbook()
    for row in [["city", "rank"], ["Oslo", 2.0], ["Lima", "#N/A"]]:
        workbook.active.append(row)
    workbook.active["WWW400"] = " "
    workbook.save(path := tmp_path / "cities.xlsx")
    assert data.read_table(path).to_dict("list") == {"city": ["Oslo", "Lima"], "rank": [2, None]}
    workbook.active["ZZ500"] = "checked"
    workbook.save(path)
    with pytest.raises(ValueError, match=r"line 500: .* column 702"):
        data.read_table(path)
    assert get_peak_megabytes() < 10


def test_source_table_keeps_text_cells_exactly(tmp_path):
    texts = ["    x = 1\n\tprint(x)\n", "Trailing space "]
    (tmp_path / "code.csv").write_text(format_csv([["id", "text"], *enumerate(texts)]))
    for source in (tmp_path / "code.csv", pd.DataFrame({"text": texts})):
        assert SourceTable.read(source).cells.text.tolist() == texts
        assert SourceTable.read(source).strip_cells().cells.text.tolist() == [text.strip() for text in texts]


@given(st.lists(st.text('a," ', min_size=1).map(lambda text: f"{text}.".strip()), min_size=1, max_size=5))
def test_read_table_keeps_literal_quotation_marks_in_unquoted_tsv(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "unquoted.tsv"
    texts = ['"Stop, she said', *texts, 'and he did."']
    path.write_text("A title\nreview\tstars\n" + "".join(f"{text}\t5\n" for text in texts))
    assert data.read_table(path).review.tolist() == texts


@given(
    st.lists(st.text('a,;"\t\n', max_size=6).map(lambda text: f"{text}."), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_source_table_round_trips_quoted_cells(tmp_path_factory, texts, separator):
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    path.write_text(format_csv([["id", "text"], *enumerate(texts)], separator))
    assert SourceTable.read(path).cells.text.tolist() == texts


def test_read_table_ignores_hidden_sheets_and_notes_but_not_a_single_column(tmp_path):
    workbook = openpyxl.Workbook()
    sheets = {
        "about": [["Collected in May"], ["By Ada"]],
        "final": [["text"], ["Kept."]],
        "draft": [["id", "text"], [1, "Old."]],
    }
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path := tmp_path / "stories.xlsx")
    with pytest.raises(ValueError, match=r"several sheets \(final, draft\); hide all but one"):
        data.read_table(path)
    workbook["draft"].sheet_state = "hidden"
    workbook.save(path)
    assert data.read_table(path).to_dict("list") == {"text": ["Kept."]}
