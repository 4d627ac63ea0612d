"""Run the experiments of docs/results/experiments.toml, and write each one's metrics and verdicts beside that file.

Usage: python -m scripts.record_results [NAME ...] [--seeds SEED ...]

A run with a notebook's defaults also becomes that notebook's stored outputs. Run directories stay in runs/results/.
"""

import argparse
import json
import shlex
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from kit import store
from kit.batch.execute import run_notebook
from kit.batch.notebooks import Notebook, find_notebook
from scripts.refresh_notebooks import store_outputs
from scripts.repository import RESULTS_DIRECTORY, ROOT, run_git


@dataclass(frozen=True)
class Experiment:
    """One table of experiments.toml, which describes the fields."""

    notebook: str
    preset: str | None = None
    parameters: store.JSONObject = field(default_factory=dict)
    seeds: list[int] = field(default_factory=lambda: [0])
    long: bool = False

    @property
    def command(self) -> str:
        """The command that repeats one run, given a SEED."""
        arguments = ["kit", "run", self.notebook, *(["--preset", self.preset] if self.preset else [])]
        for name, value in self.parameters.items():
            arguments += ["-p", name, value if isinstance(value, str) else json.dumps(value)]
        return shlex.join([*arguments, "-p", "seed", "SEED"])


def read_experiments() -> dict[str, Experiment]:
    """Return the experiments by name."""
    tables = tomllib.loads((RESULTS_DIRECTORY / "experiments.toml").read_text(encoding="utf-8"))
    return {name: Experiment(**table) for name, table in tables.items()}


def get_clean_commit(notebook: Notebook) -> str:
    """Return the checked-out commit, or exit if the code or data that `notebook` would run differs from it."""
    changes = run_git("status", "--porcelain", "--", "kit", "data", notebook.path.with_suffix(".yaml"))
    committed_cells = json.loads(run_git("show", f"HEAD:notebooks/{notebook.name}.ipynb"))["cells"]
    if ["".join(cell["source"]) for cell in committed_cells if cell["cell_type"] == "code"] != notebook.code:
        changes += f"\nThe code of {notebook.name}"
    if changes:
        raise SystemExit(f"A result names the commit that produced it, so commit these changes first:\n{changes}")
    return run_git("rev-parse", "--short", "HEAD")


def add_run(path: Path, command: str, commit: str, run_directory: Path) -> None:
    """Add a finished run to the results file at `path`. Runs of other code or parameters are discarded."""
    record = store.read_json(run_directory / "run.json")
    parameters = dict(record["parameters"])
    run = {
        "seed": parameters.pop("seed"),
        "commit": commit,
        **{key: record[key] for key in ("versions", "hardware", "models", "data", "claims")},
        "metrics": store.read_json(run_directory / "metrics.json"),
    }
    header = {"command": command, "code_hash": record["code_hash"], "parameters": parameters}
    stored = store.read_json(path)
    earlier_runs = stored["runs"] if header.items() <= stored.items() else []
    runs_by_seed = {entry["seed"]: entry for entry in [*earlier_runs, run]}
    seeds = sorted(runs_by_seed)
    results = header | {"seeds": seeds, "runs": [runs_by_seed[seed] for seed in seeds]}
    store.write_text(path, json.dumps(results, indent=1, ensure_ascii=False) + "\n")


def record_run(name: str, experiment: Experiment, seed: int) -> None:
    """Run one seed of an experiment, and add it to the experiment's results file."""
    notebook = find_notebook(experiment.notebook)
    commit = get_clean_commit(notebook)
    parameters = experiment.parameters | ({} if seed == notebook.defaults["seed"] else {"seed": seed})
    run_directory = ROOT / "runs/results" / name / f"seed-{seed}"
    previous = store.read_json(run_directory / "run.json")
    # A long run that was interrupted resumes from its checkpoints.
    should_resume = experiment.long and previous.get("status") in ("running", "interrupted")
    run_notebook(notebook.name, parameters, preset=experiment.preset, out=run_directory, overwrite=not should_resume)
    add_run(RESULTS_DIRECTORY / f"{name}.json", experiment.command, commit, run_directory)
    if not (parameters or experiment.preset):
        store_outputs(notebook, run_directory)
    print(f"{name}, seed {seed}: {run_directory}", flush=True)


def main() -> None:
    """Record the experiments that the command line names, or all but the long ones."""
    experiments = read_experiments()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=experiments, metavar="NAME")
    parser.add_argument("--seeds", nargs="+", type=int, help="by default those that the experiment lists")
    options = parser.parse_args()
    for name in options.names or [name for name, experiment in experiments.items() if not experiment.long]:
        for seed in options.seeds or experiments[name].seeds:
            record_run(name, experiments[name], seed)


if __name__ == "__main__":
    main()
