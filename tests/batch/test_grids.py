import math

import nbformat
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kit.batch.grids import expand_grid
from kit.batch.notebooks import find_notebook

PARAMETERS = 'name = "a"\nn = 1\nrate = 0.5\nlayers: list[int] = [1]\nunit: str | None = None\noptions: dict = {}'


@pytest.fixture
def expand_yaml(tmp_path):
    cell = nbformat.v4.new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]})
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), tmp_path / "example.ipynb")

    def expand_yaml(text):
        (tmp_path / "grid.yaml").write_bytes(text.encode())
        return expand_grid(find_notebook(str(tmp_path / "example")), tmp_path / "grid.yaml")

    return expand_yaml


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("name: [no, 1984, 007, '1.10', 2020-01-01]", ["no", "1984", "007", "1.10", "2020-01-01"]),
        ("rate: [1e-3, 2]", [0.001, 2.0]),
        ("\ufeff# seeds\r\n\r\nn:\r\n  - 1\r\n  - 2\r\n", [1, 2]),
        ('{"n": [1, 2]}', [1, 2]),
        ("n: 3", [3]),
        ("layers: [2, 4]", [[2, 4]]),
        ("layers: [[2], [2, 4], []]", [[2], [2, 4], []]),
        ("unit: [null, None, metre]", [None, None, "metre"]),
        ("options: {a: [1]}", [{"a": [1]}]),
        ("- n: [1, 2]\n- n: 7", [1, 2, 7]),
    ],
)
def test_expand_grid_converts_values_to_parameter_type(expand_yaml, text, expected):
    assert [value for point in expand_yaml(text) for value in point.values()] == expected


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    names=st.lists(st.text(), min_size=1, max_size=3, unique=True),
    numbers=st.lists(st.integers(), min_size=1, max_size=3, unique=True),
)
def test_expand_grid_returns_cartesian_product(expand_yaml, names, numbers):
    points = expand_yaml(yaml.safe_dump({"name": names, "n": numbers}))
    assert len(points) == math.prod(map(len, (names, numbers)))
    assert {(point["name"], point["n"]) for point in points} == {(name, n) for name in names for n in numbers}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must give each parameter its values"),
        ("{}", "grid is empty"),
        ("n: [1", "not valid YAML"),
        ("n: []", "no value for 'n'"),
        ("n: [1, x]", "'n' must be int, not 'x'"),
        ("n: 1, 2", "'n' must be int"),
        ("N: [1]", "no parameter 'N'"),
        ("n: [1]\nn: [2]", "line 2: 'n' is listed twice"),
        ("options: !!python/object/apply:os.getcwd {}", "not valid YAML"),
        (f"n: {list(range(101))}\nrate: {list(range(100))}", "10,100 runs, past the limit of 10,000"),
        ("".join(f"- n: {n}\n" for n in range(10_001)), "list of 10,001 grids"),
        ("options: &a {a: *a}", "aliases expand past the limit"),
        ("n: [&a0 xxxxxxxx" + "".join(f", &a{n + 1} [*a{n}, *a{n}]" for n in range(40)) + "]", "aliases expand past"),
        ("layers: [[(1, 2)]]", "splits a tuple"),
        ("options: {a:1}", "a name has no value"),
        ("#" * 1_000_001, "limit of 1 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_expand_grid_reports_cause_of_invalid_grid(expand_yaml, text, message):
    with pytest.raises(ValueError, match=message):
        expand_yaml(text)
