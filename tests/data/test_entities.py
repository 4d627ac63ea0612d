import datetime
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kit.data import read_entities
from kit.data.entities import parse_numbers
from kit.data.tables import SourceTable

EXPECTED = [["NA", 1234.5], ["911", -2.0], ["Dvořák, A.", 7.0]]


def write_and_read(tmp_path, text, name="table.csv", **options):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read_entities(tmp_path / name, **options).to_numpy().tolist()


@pytest.mark.parametrize(
    "text",
    [
        'name,size\nNA,1234.5\n911,-2\n"Dvořák, A.",7\n',
        '\ufeffNAME , Size\r\nNA,"1,234.50"\r\n\r\n,\r\n 911 , −2\r\n"Dvořák, A.",7',
        "name;size\nNA;1.234,5\n911;-2\nDvořák, A.;7,0\n",
        "sep=;\nname;size\nNA;1 234,5\n911;(2)\nDvor\u030cák,\u00a0A.;7 €\n",
        "Sizes of things\n\nname\tsize\nNA\t1.2345e3\n911\t-2\nDvořák, A.\t7\n",
        'Sizes,,\n,,\n,name,size\n0,NA,1234.5\n1,911,-2\n2,"Dvořák, A.",7\n',
    ],
)
def test_read_entities_accepts_csv_dialects(tmp_path, text):
    assert write_and_read(tmp_path, text) == EXPECTED


def test_read_entities_accepts_json_lines_workbooks_and_dataframes(tmp_path):
    lines = "\n\n".join(json.dumps({"entity_label": label, "value": value, "idx": 3}) for label, value in EXPECTED)
    assert write_and_read(tmp_path, lines, "table.jsonl") == EXPECTED
    frame = pd.DataFrame([["NA", 1234.5], [911, -2], ["Dvořák, A.", 7]], columns=["Label", "size"])
    frame.to_excel(tmp_path / "table.xlsx", startrow=2, startcol=1, index=False)
    for source in (frame, frame.set_index("Label"), tmp_path / "table.xlsx"):
        assert read_entities(source).to_numpy().tolist() == EXPECTED


def test_read_entities_converts_dates_and_eras_to_years():
    cells = [
        "1879-03-14",
        "14.03.1879",
        "3/14/1879",
        "March 14, 1879",
        "14 Mar 1879",
        datetime.date(1879, 3, 14),
        "AD 1879",
    ]
    bc_cells = ["44 BC", "44 b.c.e.", "44BC", "BC 44", "15 March 44 BC", "March 15, 44 B.C.", "-0044-03-15", "−44"]
    frame = pd.DataFrame({"name": "x", "born": [*cells, *bc_cells, "24 August 79 CE", "Dec 1879"]})
    assert read_entities(frame).value.tolist() == [1879] * 7 + [-44] * len(bc_cells) + [79, 1879]


def test_read_entities_keeps_duplicate_and_incomplete_rows(tmp_path):
    rows = write_and_read(tmp_path, "name,size\nA,1\nA,1\nB,\nC,#DIV/0!\nD,n/a\n,4\n")
    assert [label for label, _ in rows] == ["A", "A", "B", "C", "D", None]
    np.testing.assert_array_equal([value for _, value in rows], [1, 1, np.nan, np.nan, np.nan, 4])


@given(st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=5), st.sampled_from([",.", ".,", " ,", "'."]))
def test_parse_numbers_round_trips_any_separator_convention(cents, separators):
    cells = [f"{amount / 100:,.2f}".translate(str.maketrans(",.", separators)) for amount in cents]
    assert parse_numbers(SourceTable.read(pd.DataFrame({"v": cells})), "v").tolist() == [
        amount / 100 for amount in cents
    ]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("name,size\nA,1\n", {"value": "born"}, "no column 'born'; its columns are name, size"),
        ("name,a,b\nA,1,2\n", {}, "set value to one of a, b"),
        ("name,size\nA,1\nB,2\nC,big\n", {}, "line 4: 'big' in 'size' is not a number"),
        ("name,born\nA,14/03/79\n", {}, "line 2: .* a date with a full year"),
        ("name,born\nA,-44 BC\n", {}, "line 2: '-44 BC' in 'born' is not"),
        ("name;size\nA;1.234\n", {}, "thousands or decimals; pass decimal="),
        ('name,size\nA,"1,234"\n', {}, "thousands or decimals; pass decimal="),
        ("name,size\nA,1\nB,2\nC,1,234\n", {}, "line 4: more cells than the header"),
        ('name,size\nA,1\n"B,2\nC,3\n', {}, "line 3: a quotation mark"),
        ("name,size,Size\nA,1,2\n", {"value": "SIZE"}, "2 columns called"),
        ("name,size\nDvořák,1\n".encode("cp1250"), {}, "not UTF-8"),
        ("name,size\nA,1\nB,2\nTotal,3\n", {}, "line 4: a total"),
        ("name,size\n", {}, "no rows"),
        ("name\tsize\nA\t1.234\nB\t56\n", {}, "thousands or decimals; pass decimal="),
        ("name,found\nIron,Ancient\nNeon,1898\n", {"value": "found"}, "line 2: .* pass missing='Ancient'"),
        (f"name,size\nA,{'9' * 400}\n", {}, "line 2: .* not a number within"),
        (f'{{"name": "A", "value": {"9" * 400}}}', {"name": "t.jsonl"}, "line 1: .* not a number within"),
        (f'{{"name": "A", "value": {"9" * 5000}}}', {"name": "t.jsonl"}, "line 1: .* number is too long"),
        ("name,label,size\nLima,port,1\nOslo,port,2\n", {}, "set label to one of label, name"),
        ("city,label,size\nLima,port,1\nOslo,port,2\n", {}, "set label to one of label, city"),
        ("country,capital,size\nPeru,Lima,1\nItaly,Rome,2\n", {}, "set label to one of country, capital"),
        ("Lima,n/a\nOslo,7\nRome,28\n", {}, "could be headers or an entity"),
        ("Lima,2000\nOslo,700000\nRome,2800000\n", {}, "could be headers or an entity; set value='2000'"),
        ('{"name": "A", "value": 1}\n{"name"', {"name": "t.jsonl"}, "line 2: not valid JSON"),
        ("name,size", {"name": "t.xlsx"}, "not an .xlsx workbook"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_read_entities_error_names_the_cause(tmp_path, text, options, message):
    with pytest.raises(ValueError, match=message):
        write_and_read(tmp_path, text, **options)


def test_read_entities_decimal_resolves_an_ambiguous_column(tmp_path):
    assert [write_and_read(tmp_path, "name;size\nA;1.234\n", decimal=decimal)[0][1] for decimal in ".,"] == [
        1.234,
        1234,
    ]


CITIES = pd.DataFrame({"country": ["Peru", "Peru", "Italy"], "area": [2672, 385, 130]}, ["Lima", "Cusco", "Turin"])


def test_read_entities_takes_names_from_a_pandas_index(tmp_path):
    CITIES.to_csv(tmp_path / "frame.csv")
    CITIES.area.to_csv(tmp_path / "series.csv")
    CITIES.area.rename(None).to_csv(tmp_path / "unnamed.csv")
    CITIES.to_excel(tmp_path / "frame.xlsx")
    CITIES.reset_index(names="city").to_csv(tmp_path / "numbered.csv")
    frames = [
        CITIES,
        CITIES.set_index("country", append=True),
        CITIES.reset_index(names="city").set_index("city", drop=False),
        pd.read_csv(tmp_path / "frame.csv"),
        pd.read_csv(tmp_path / "numbered.csv"),
    ]
    for source in [*frames, *tmp_path.iterdir()]:
        assert read_entities(source).to_numpy().tolist() == [["Lima", 2672], ["Cusco", 385], ["Turin", 130]], source


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Element,Symbol,State,Mass\nHelium,He,gas,4\nNeon,Ne,gas,20\n", ["Element", "Mass"]),
        ("gasId,state,gas,mass\n7,inert,Helium,4\n9,inert,Neon,20\n", ["gas", "mass"]),
        ("symbol,mass\nHelium,4\nNeon,20\n", ["symbol", "mass"]),
        ("finder,name,mass\nJanssen,Helium,4\nRamsay,Neon,20\n", ["name", "mass"]),
        ("name,,mass\nHelium,He,4\nNeon,Ne,20\n", ["name", "mass"]),
        ("Source,a handbook\n\nname,mass\nHelium,4\nNeon,20\n", ["name", "mass"]),
        ("gas,mass\n,g/mol\nHelium,4\nNeon,20\n", ["gas", "mass"]),
        ("gas,mass\nUnit,(g/mol)\nHelium,4\nNeon,20\n", ["gas", "mass"]),
        ("name,2020\nHelium,4\nNeon,20\n", ["name", "2020"]),
        ("gas,2020 mass\nHelium,4\nNeon,20\n", ["gas", "2020 mass"]),
        (",Gases\n,gas,mass\n,Helium,4\n,Neon,20\n", ["gas", "mass"]),
        ("Gases,Measurements\nname,mass\nHelium,４\nNeon,20\n", ["name", "mass"]),
        ("0,1\nHelium,4\nNeon,20\n", ["0", "1"]),
        ("Helium,4\nNeon,20\n", ["column 1", "column 2"]),
    ],
)
def test_read_entities_infers_the_header_and_unambiguous_columns(tmp_path, text, columns):
    assert write_and_read(tmp_path, text) == [["Helium", 4], ["Neon", 20]]
    assert list(read_entities(tmp_path / "table.csv").attrs["columns"].values()) == columns


@pytest.mark.parametrize("first_value", ["1879", "", "14 March 1879"])
def test_read_entities_keeps_the_first_row_of_a_file_without_a_header(tmp_path, first_value):
    rows = write_and_read(tmp_path, f"Einstein,{first_value}\nCurie,1867\nBohr,1885\n")
    assert [label for label, _ in rows] == ["Einstein", "Curie", "Bohr"]


def test_read_entities_keeps_a_numeric_header_that_the_user_names(tmp_path):
    assert write_and_read(tmp_path, "drug,10,20\nA,1,2\nB,3,4\n", value="20") == [["A", 2], ["B", 4]]


@pytest.mark.parametrize("missing", ["ancient", ["Ancient", -999]])
def test_read_entities_missing_marks_the_users_own_values(tmp_path, missing):
    rows = write_and_read(tmp_path, "name,found\nIron,Ancient\nNeon,1898\nTin,-999.0\n", missing=missing)
    np.testing.assert_array_equal(
        [value for _, value in rows], [np.nan, 1898, -999 if missing == "ancient" else np.nan]
    )
