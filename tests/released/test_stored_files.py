"""Files that commit b38a723 stored must load with the results that it got from them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released.stored_files import READERS


def assert_nested_close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() >= expected.keys()
        for key, value in expected.items():
            assert_nested_close(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_nested_close(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-5)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", READERS)
def test_released_file_loads_with_released_result(name, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("stored_files.tar.gz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    assert_nested_close(READERS[name](), json.loads(Path("expected.json").read_text())[name])
