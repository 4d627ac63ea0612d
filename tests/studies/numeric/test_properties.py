from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from kit.data import preview, read_entities
from kit.studies import numeric

ELEMENTS_PATH = Path(__file__).with_name("elements.csv")  # model-written
WIKIDATA_KEYS = ["P569", "P570", "P571", "P2031", "P1082", "P2046", "P2044", "P625.lat", "P625.long"]


def test_load_properties_applies_entry_options_and_holds_out_test_entities():
    table = read_entities("people", value="birth_year").rename(columns={"value": "Annual revenue"})
    revenue_entry = {"data": table[::-1], "prompt": "{} earns {{", "suffix": " $", "unit": "USD"}
    birth_year, revenue = numeric.load_properties(["people", revenue_entry])
    assert revenue.name == "annual revenue"
    assert revenue.fill(["A"], suffix=True) == ([" A earns {{ $"], [(1, 2)])
    assert not set(birth_year.test.label) & {*revenue.train.label, *revenue.dev.label}
    test_count = len(birth_year.test)
    assert birth_year.counts.loc["test"].tolist() == [240, 0, 240 - test_count, test_count]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "wikidata/P1"}, "choose from wikidata/P569"),
        ({"data": "people/height"}, "no column 'height'"),
        ({"data": pd.DataFrame({"name": list("abcdefghijklmnopqrst"), "born": range(10608, 10628)})}, "serial dates"),
        ({"data": "places/longitude", "unit": "latitude"}, r"outside \[-90, 90\]"),
        ({"unit": "kilometrs"}, "did you mean 'kilometres'"),
        ({"prompt": "When?"}, "exactly one {}"),
        ({"sizes": (4, 5, 5)}, "Too few rows for birth year: the train split has 4"),
        ({"data": pd.DataFrame({"name": [f"n{i}" for i in range(30)], "size": 7})}, r"size is constant \(7\)"),
    ],
)
def test_load_property_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        numeric.load_property(**options)


def test_missing_marker_drops_rows_and_preview_names_columns():
    with pytest.raises(ValueError, match="missing='Ancient'"):
        numeric.load_property(ELEMENTS_PATH, value="year_discovered")
    prop = numeric.load_property(ELEMENTS_PATH, value="year_discovered", missing="Ancient")
    assert prop.counts.incomplete.sum() == 10
    assert preview(prop.table).to_dict("list") == {
        "label (name)": ["Hydrogen", "Helium", "Lithium"],
        "value (year_discovered)": [1766, 1868, 1817],
    }


def test_load_property_reads_every_kind_of_source_identically(tmp_path):
    table = pd.read_csv(ELEMENTS_PATH)
    table.to_json(tmp_path / "elements.json", orient="records")
    table.to_parquet(tmp_path / "elements.parquet")
    table.to_csv(tmp_path / "elements.csv.gz", index=False)
    expected = numeric.load_property(ELEMENTS_PATH, value="atomic_mass")
    for source in [*tmp_path.iterdir(), table, datasets.Dataset.from_pandas(table)]:
        pd.testing.assert_frame_equal(numeric.load_property(source, value="atomic_mass").test, expected.test)


def test_unit_is_checked_on_rows_beyond_sizes_and_advice_resolves_error():
    table = pd.DataFrame({"name": [f"n{index}" for index in range(60)], "population": [*range(59), -999]})
    with pytest.raises(ValueError, match=r"'n59' has the value -999.*missing=-999 "):
        numeric.load_property(table, sizes=(10, 3, 3))
    assert numeric.load_property(table, missing=-999).counts.used.sum() == 59


@pytest.mark.parametrize(
    ("header", "first_value", "expected_prompt", "expected_unit"),
    [
        ("Year discovered", 1800, " In what year was {} discovered?", "year"),
        ("publication_year", 1800, " What is the publication year of {}?", "year"),
        ("visitors per year", 1800, " What is the visitors per year of {}?", None),
        ("speed", 1800, " What is the speed of {}?", None),
        ("employed", 5, " What is the employed of {}?", None),
    ],
)
def test_only_calendar_years_get_year_defaults(header, first_value, expected_prompt, expected_unit):
    table = pd.DataFrame({"name": [f"n{index}" for index in range(30)], header: first_value + np.arange(30)})
    prop = numeric.load_property(table)
    assert (prop.prompt, prop.unit) == (expected_prompt, expected_unit)


@pytest.mark.parametrize(("split", "index", "message"), [("valid", 0, "choose from train"), ("dev", 5, "got index=5")])
def test_entity_rejects_invalid_split_and_index(split, index, message):
    with pytest.raises(ValueError, match=message):
        numeric.load_property("people", sizes=(10, 5, 5)).entity(split, index)


@pytest.mark.slow
@pytest.mark.parametrize("key", WIKIDATA_KEYS)
def test_load_property_reads_authors_files_unchanged(papers_data, key):
    path = papers_data / "wikidata" / f"numprop_{key}.quantile_9.sample_0.train.jsonl"
    by_name = numeric.load_property(f"wikidata/{key}")
    by_path = numeric.load_property(path)
    assert by_name.counts.rows.tolist() == [1000, 500, 500]
    assert by_name.counts.incomplete.sum() == 0
    np.testing.assert_allclose(by_name.train.value, pd.read_json(path, lines=True).value)
    assert by_path.test.equals(by_name.test)
    assert np.isfinite(numeric.targets(by_name, "power")["test"]).all()
