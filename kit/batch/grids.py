"""Expand a grid of parameter values into one point for each run."""

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from kit import store
from kit.batch import literals, notebooks, parameters

type Grid = store.PathLike | Mapping[str, object] | Sequence[Mapping[str, object]]

_MAX_RUNS = 10_000


def expand_grid(notebook: notebooks.Notebook, grid: Grid) -> list[dict[str, object]]:
    """Return every combination of the grid's values, with names and types checked. A list of grids is concatenated."""
    content = literals.read_yaml(Path(grid).expanduser()) if isinstance(grid, str | os.PathLike) else grid
    items = content if isinstance(content, Sequence) else [content]
    subgrids = [item for item in items if isinstance(item, Mapping)]
    if len(subgrids) < len(items):
        raise ValueError("The grid must give each parameter its values, as in `seed: [0, 1, 2]`.")
    if not subgrids or not all(subgrids):
        raise ValueError("The grid is empty; give each parameter its values, as in `seed: [0, 1, 2]`.")
    if len(subgrids) > _MAX_RUNS:
        raise ValueError(f"The grid is a list of {len(subgrids):,} grids, past the limit of {_MAX_RUNS:,} runs.")
    converted = [
        {str(name): _convert_axis(notebook.get_parameter(name), values) for name, values in subgrid.items()}
        for subgrid in subgrids
    ]
    run_count = sum(math.prod(map(len, axes.values())) for axes in converted)
    if run_count > _MAX_RUNS:
        raise ValueError(f"The grid has {run_count:,} runs, past the limit of {_MAX_RUNS:,}; split it into sweeps.")
    return [dict(zip(axes, values, strict=True)) for axes in converted for values in itertools.product(*axes.values())]


def _convert_axis(parameter: parameters.Parameter, values: object) -> list[object]:
    """Return one value for each item of a list, unless only the list as a whole has the parameter's type."""
    if not isinstance(values, list | tuple | range):
        return [parameter.convert_value(values)]
    if not values:
        raise ValueError(f"The grid lists no value for {parameter.name!r}; to try an empty list, write [[]].")
    if len(values) > _MAX_RUNS:
        raise ValueError(f"The grid has {len(values):,} values of {parameter.name!r}, past the limit of {_MAX_RUNS:,}.")
    try:
        return [parameter.convert_value(item) for item in values]
    except ValueError:
        with suppress(ValueError):  # if both fail, the error about one item is the more specific
            return [parameter.convert_value(list(values))]
        raise
