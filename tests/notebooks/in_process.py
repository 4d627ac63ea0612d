"""Run a bundled notebook's cells in the test process, and collect its claims."""

import contextlib
import io
from collections import Counter
from unittest import mock

import kit
from kit.batch.notebooks import find_notebook
from kit.scorers import Verdict

NULL_SEEDS = range(20)


class ClaimRecorder(mock.MagicMock):
    """A stand-in for `kit.Run` that keeps the verdicts, the metrics and the cells' `namespace`, but no view."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.verdicts, self.values = folder, {}, {}

    def _get_child_mock(self, **options):
        return mock.MagicMock(**options)

    def claim(self, statement, holds):
        assert isinstance(holds, Verdict), f"{statement!r} does not come from an interval"
        self.verdicts[statement] = holds

    def metrics(self, digits=2, /, **values):
        self.values |= values


def execute_preset(name, preset, parameters):
    """Execute a notebook's `preset` with `parameters`, which may be any objects, and return its namespace."""
    notebook = find_notebook(name)
    _, parameters_cell, *cells = notebook.code
    namespace = {"display": mock.Mock()}
    exec(parameters_cell, namespace)
    assert parameters.keys() <= namespace.keys(), f"{name} has no parameter {parameters.keys() - namespace.keys()}"
    namespace |= notebook.presets[preset] | parameters
    for index, source in enumerate(cells, start=2):
        exec(compile(source, f"<{name}, code cell {index}>", "exec"), namespace)
    return namespace


def run_cells(name, directory, preset="smoke", **parameters):
    """Execute a preset without drawing anything, and return its `ClaimRecorder`."""
    recorder = ClaimRecorder(directory)
    with (
        mock.patch.object(kit, "Run", return_value=recorder),
        mock.patch.object(kit.views, "explore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        recorder.namespace = execute_preset(name, preset, parameters)
    return recorder


def count_holding_claims(recorders):
    """Return the number of runs in which each claim holds, including the claims that never do."""
    counts = Counter()
    for recorder in recorders:
        counts.update({statement: int(bool(verdict)) for statement, verdict in recorder.verdicts.items()})
    return counts
