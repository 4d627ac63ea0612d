"""Read and write a sweep directory.

`sweep.json` is the manifest of its runs, and `runs/` holds them. The tables and `index.html` are derived from those.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from kit import store
from kit.batch import notebooks, report, summaries
from kit.views import Table, style

_FORMAT = 1
_RUN_COLUMNS = ("run", "status", "seconds", "error")


class _SweepRuns(NamedTuple):
    """What a sweep has stored, with one entry or row for each run. Only a finished run has metrics and verdicts."""

    points: list[store.JSONObject]
    records: list[store.JSONObject]
    metrics: pd.DataFrame
    verdicts: pd.DataFrame  # a column for each statement


def load_sweep(folder: store.PathLike, table: str | None = None, *, claims: bool = False) -> pd.DataFrame:
    """Load the parameters and results of every run in a sweep.

    Args:
        folder: The sweep directory, which was given to `sweep` as `out`.
        table: The name under which each run saved a table, to load those tables in place of the metrics.
        claims: Whether to load the verdicts in place of the metrics, in a column for each claim's statement.

    Returns:
        One row for each run. The columns are the parameters that the grid or `parameters` set, the metrics, `run` (the
        run directory, relative to `folder`), `status` ("finished", "failed" or "waiting"), `seconds` and `error`. Only
        a finished run has metrics. With `table`, the rows of every run's table, each preceded by the run's parameters.
        If two columns would have the same name, one gets the suffix " (metric)" or " (parameter)".

    Raises:
        ValueError: If `table` is given with `claims`, or while a run has not finished or did not save that table.

    Example:
        This sweep has one run, which has not started.

        >>> from kit import store
        >>> store.write_text("seeds/sweep.json", '{"format": 1, "runs": {"0a1b": {"seed": 0}}}')
        >>> kit.load_sweep("seeds")[["seed", "run", "status"]]
           seed        run   status
        0     0  runs/0a1b  waiting
    """
    directory = Path(folder).expanduser()
    points = _read_manifest(directory)["runs"]
    if table is None:
        runs = _read_runs(directory, points)
        return _tabulate_runs(runs, runs.verdicts if claims else runs.metrics)
    if claims:
        raise ValueError(f"table={table!r} and claims=True select different results; pass only one.")
    return pd.concat(
        [_load_run_table(directory, key, point, table) for key, point in points.items()], ignore_index=True
    )


def summarize_sweep(
    folder: store.PathLike, over: str | Sequence[str] | None = None, *, claims: bool = False
) -> pd.DataFrame:
    """Compute each metric's mean and 95% interval over a sweep's seeds, by the other parameters.

    The interval is Student's t over the runs, so it covers only the variation that the seed causes.

    Args:
        folder: The sweep directory, which was given to `sweep` as `out`.
        over: The parameter or parameters whose values are replicates. The default is `seed`, if the sweep sets it.
        claims: Whether to count each claim's verdicts, in place of averaging each metric.

    Returns:
        One row for each combination of the other parameters and each metric. The columns are those parameters,
        `metric`, `mean`, `low`, `high`, and four counts that add up to the number of runs: `n` (in the mean),
        `undefined` (finished, but the metric is NaN or absent), `failed` and `waiting`. The bounds are NaN if `n` < 2.
        With `claims`, the columns after the parameters are `claim`, and the numbers of runs in which it `holds`,
        `fails`, is `inconclusive`, or is `absent` because the run did not make it or has not finished.

    Raises:
        ValueError: If `over` names a parameter that the sweep does not set.

    Example:
        This sweep has two runs, which have not started.

        >>> from kit import store
        >>> store.write_text("two/sweep.json", '{"format": 1, "runs": {"0a": {"seed": 0}, "1b": {"seed": 1}}}')
        >>> kit.summarize_sweep("two")[["n", "failed", "waiting"]]
           n  failed  waiting
        0  0       0        2
    """
    directory = Path(folder).expanduser()
    points = _read_manifest(directory)["runs"]
    names = [over] if isinstance(over, str) else list(over or ())
    if unknown_names := set(names) - set(choices := next(iter(points.values()))):
        raise ValueError(f"The sweep does not set over={min(unknown_names)!r}; choose from {', '.join(choices)}.")
    return _summarize_runs(_read_runs(directory, points), names or ["seed"], claims)


def check_directory(directory: Path, notebook: notebooks.Notebook) -> None:
    """Raise `FileExistsError` unless `directory` is new, is empty or holds a sweep of `notebook`."""
    if directory.is_dir() and any(not path.name.startswith(".") for path in directory.iterdir()):
        if not (directory / "sweep.json").exists():
            raise FileExistsError(f"{directory} holds other files and is not a sweep directory; choose another --out.")
        if (stored_name := _read_manifest(directory)["notebook"]) != notebook.name:
            raise FileExistsError(f"{directory} holds a sweep of {stored_name}; choose another --out.")


def write_manifest(
    directory: Path, notebook: notebooks.Notebook, preset: str | None, points: dict[str, store.JSONObject]
) -> None:
    """Make `points`, by run key, the sweep's runs. An earlier grid's runs stay on disk, for a later grid to reuse."""
    manifest = {"format": _FORMAT, "notebook": notebook.name, "title": notebook.title, "preset": preset, "runs": points}
    store.update_json(directory / "sweep.json", manifest)
    write_summary(directory)


def read_run_record(directory: Path, key: str) -> store.JSONObject:
    """Return a run's run.json, with its relative path as `run`. If there is none, `status` is "waiting"."""
    return {"status": "waiting"} | store.read_json(directory / "runs" / key / "run.json") | {"run": f"runs/{key}"}


def write_summary(directory: Path) -> pd.DataFrame:
    """Write table.csv, summary.csv, claims.csv and index.html, and return the table of runs."""
    manifest = _read_manifest(directory)
    runs = _read_runs(directory, manifest["runs"])
    table = _tabulate_runs(runs, runs.metrics)
    summary, claims = _summarize_runs(runs, ["seed"], claims=False), _summarize_runs(runs, ["seed"], claims=True)
    for name, data in {"table": table, "summary": summary, "claims": claims}.items():
        store.write_text(directory / f"{name}.csv", Table(data).to_csv())
    parameter_count = len(runs.points[0])
    page = report.TEMPLATES.get_template("index.html.j2").render(
        manifest,
        summary=summary.to_dict("records"),
        claims=claims,
        group_names=summary.columns[: -len(summaries.COLUMNS)],
        rows=table.to_dict("records"),
        parameters=table.columns[:parameter_count],
        metrics=[name for name in table.columns[parameter_count : -len(_RUN_COLUMNS)] if not _is_bound(name, table)],
        counts=table["status"].value_counts().to_dict(),
        reports=report.read_static_reports(directory, table["run"]),
        format_number=style.format_number,
        notna=pd.notna,
    )
    store.write_text(directory / "index.html", page)
    return table


def _read_runs(directory: Path, points: store.JSONObject) -> _SweepRuns:
    records = [read_run_record(directory, key) for key in points]
    # What a failed run saved before its error could be mistaken for results.
    finished = [record if record["status"] == "finished" else {} for record in records]
    metrics = [store.read_json(directory / record["run"] / "metrics.json") if record else {} for record in finished]
    verdicts = [record.get("claims", {}) for record in finished]
    return _SweepRuns(list(points.values()), records, pd.DataFrame(metrics, dtype=float), pd.DataFrame(verdicts))


def _tabulate_runs(runs: _SweepRuns, values: pd.DataFrame) -> pd.DataFrame:
    parameters = _suffix_columns(pd.DataFrame(runs.points), _RUN_COLUMNS, "parameter")
    values = _suffix_columns(values, (*parameters, *_RUN_COLUMNS), "metric")
    return pd.concat([parameters, values, pd.DataFrame(runs.records, columns=_RUN_COLUMNS)], axis=1)


def _summarize_runs(runs: _SweepRuns, over: Sequence[str], claims: bool) -> pd.DataFrame:
    if claims:
        return summaries.count_verdicts(runs.points, runs.verdicts, over)
    metrics = runs.metrics[[name for name in runs.metrics if not _is_bound(name, runs.metrics)]]
    return summaries.summarize_runs(runs.points, [record["status"] for record in runs.records], metrics, over)


def _is_bound(column: str, table: pd.DataFrame) -> bool:
    """Return whether `column` is the lower or upper bound of another metric's interval."""
    metric, _, suffix = column.rpartition("_")
    return suffix in ("low", "high") and {metric, f"{metric}_low", f"{metric}_high"} <= set(table)


def _load_run_table(directory: Path, key: str, point: store.JSONObject, name: str) -> pd.DataFrame:
    if (status := read_run_record(directory, key)["status"]) != "finished":
        raise ValueError(f"{directory} is incomplete: the run with {point} has status {status}. Run the sweep again.")
    paths = {path.stem: path for path in (directory / "runs" / key / "tables").glob("*.json")}
    if name not in paths:
        raise ValueError(f"The runs in {directory} have no table {name!r}; choose from {', '.join(sorted(paths))}.")
    table = pd.DataFrame(json.loads(paths[name].read_bytes()))
    parameters = _suffix_columns(pd.DataFrame([point] * len(table)), tuple(table), "parameter")
    return pd.concat([parameters, table], axis=1)


def _suffix_columns(table: pd.DataFrame, reserved_names: tuple[str, ...], suffix: str) -> pd.DataFrame:
    return table.rename(columns={name: f"{name} ({suffix})" for name in reserved_names})


def _read_manifest(directory: Path) -> store.JSONObject:
    if not (manifest := store.read_json(directory / "sweep.json")):
        raise FileNotFoundError(f"{directory} is not a sweep directory: it has no sweep.json.")
    store.check_format_version(directory, manifest["format"], _FORMAT)
    return manifest
