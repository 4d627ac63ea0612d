import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from kit import credentials
from kit.batch.cli import main

SECRET = "q7Lm2Zx9Vt4Rb8Nc"
PARAMETERS = 'base_url: str | None = None\nkey_variable: str | None = None\noptions = {}\nsystem = ""\nseed = 0'


@pytest.mark.parametrize("source", ["argument", "preset", "grid", "default"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("key_variable", SECRET),
        ("key_variable", SECRET.upper()),
        ("base_url", f"http://me:{SECRET}@localhost/v1"),
        ("base_url", f"localhost/v1?code={SECRET}"),
        ("options", {"headers": {"X-Api-Key": SECRET}}),
        ("system", f"https://localhost/table.csv?x=1&token={SECRET}"),
        ("system", f"Use {SECRET}-from-environment."),
        ("seed", f"sk-{SECRET}"),
    ],
)
def test_credential_is_refused_before_anything_is_written(write_notebook, monkeypatch, source, name, value):
    monkeypatch.setenv("EXAMPLE_TOKEN", f"{SECRET}-from-environment")
    write_notebook(PARAMETERS + (f"\n{name} = {value!r}" if source == "default" else ""))
    Path("study.yaml").write_text(json.dumps({"example": {name: value}}))
    Path("grid.yaml").write_text(json.dumps({name: [value]}))
    arguments = {
        "argument": ["run", "-p", name, str(value)],
        "preset": ["run", "--preset", "example"],
        "grid": ["sweep", "--grid", "grid.yaml"],
        "default": ["run"],
    }[source]
    result = CliRunner().invoke(main, [*arguments, "study", "--out", "out"])
    assert f"Parameter {name!r} appears to contain a key" in result.output
    assert SECRET.lower() not in result.output.lower()
    assert not Path("out").exists()


def test_check_parameters_accepts_ordinary_values(monkeypatch):
    monkeypatch.setenv("LOCAL_API_KEY", "anything")
    credentials.check_parameters(
        {
            "base_url": "http://localhost:8000/v1",
            "key_variable": "UNSET_HERE_API_KEY_2",
            "system": "Say anything about risk-assessment0123456789 to me@example.org: why?",
            "token": " Amsterdam",
            "key": "birth_year",
            "options": {"max_tokens": 5, "api_key": "EMPTY"},
        }
    )


def test_yaml_error_does_not_quote_line(write_notebook):
    write_notebook(PARAMETERS)
    Path("grid.yaml").write_text(f"key_variable: [{SECRET}, }}")
    output = CliRunner().invoke(main, ["sweep", "study", "--grid", "grid.yaml", "--out", "out"]).output
    assert "line 1" in output
    assert SECRET not in output


@pytest.mark.slow
def test_key_that_cell_prints_or_raises_is_redacted(write_notebook, monkeypatch):
    monkeypatch.setenv("EXAMPLE_LOGIN", SECRET)
    write_notebook(PARAMETERS, "import os\nprint(os.environ[key_variable])", "raise OSError(os.environ[key_variable])")
    result = CliRunner().invoke(main, ["run", "study", "-p", "key_variable", "EXAMPLE_LOGIN", "--out", "out"])
    assert result.output.startswith("Error: OSError: [key]")
    assert [path.name for path in Path("out").iterdir() if SECRET in path.read_text()] == []
