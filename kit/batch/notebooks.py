"""Find and copy notebooks, and read their parameters and presets without starting a kernel."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kit import store
from kit.batch import literals
from kit.batch.parameters import Parameter, parse_parameters

INJECTED_TAG = "injected-parameters"  # as in papermill
_BUNDLED_DIRECTORY = store.get_bundled_directory("notebooks")


@dataclass(frozen=True)
class Notebook:
    """A notebook file, and the name under which its runs are recorded."""

    name: str
    path: Path

    @cached_property
    def cells(self) -> list[store.JSONObject]:
        try:
            return list(json.loads(self.path.read_bytes())["cells"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{self.path} is not a Jupyter notebook.") from None

    @property
    def code(self) -> list[str]:
        """The source of each code cell."""
        return ["".join(cell["source"]) for cell in self.cells if cell["cell_type"] == "code"]

    @property
    def title(self) -> str:
        """The first top-level heading, or else the name."""
        markdown = "\n".join("".join(cell["source"]) for cell in self.cells if cell["cell_type"] == "markdown")
        return next((line[2:].strip() for line in markdown.splitlines() if line.startswith("# ")), self.name)

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """The parameters by name. In an executed notebook, their defaults are the values of that run."""
        declared = self._parse_cell("parameters")
        return declared | {
            name: replace(injected, annotation=declared.get(name, injected).annotation)
            for name, injected in self._parse_cell(INJECTED_TAG).items()
        }

    @property
    def defaults(self) -> dict[str, object]:
        return {name: parameter.default for name, parameter in self.parameters.items()}

    @property
    def presets(self) -> dict[str, dict[str, object]]:
        """The parameter values of each preset, from the YAML file beside the notebook."""
        return {
            str(preset): {str(name): self.get_parameter(name).convert_value(value) for name, value in values.items()}
            for preset, values in self.read_presets().items()
        }

    def read_presets(self) -> dict[str, dict[str, object]]:
        """Return the presets as they are written, without checking their names and types."""
        path = self.path.with_suffix(".yaml")
        presets = (literals.read_yaml(path) if path.exists() else None) or {}
        if not isinstance(presets, dict) or not all(isinstance(values, dict) for values in presets.values()):
            raise ValueError(f"{path.name} must map each preset's name to its parameters.")
        return presets

    def get_parameter(self, name: str) -> Parameter:
        """Return a parameter, or raise a `ValueError` that lists the valid names."""
        if name not in self.parameters:
            close_names = difflib.get_close_matches(str(name), self.parameters, n=1)
            hint = f" Did you mean {close_names[0]!r}?" if close_names else ""
            choices = ", ".join(self.parameters) or "(none)"
            raise ValueError(f"{self.name} has no parameter {name!r}.{hint} Choose from {choices}.")
        return self.parameters[name]

    def resolve_overrides(self, preset: str | None, parameters: Mapping[str, object]) -> dict[str, object]:
        """Return an executed notebook's values, updated with `preset` and `parameters`, which are checked."""
        presets = {} if preset is None else self.read_presets()
        if preset is not None and preset not in presets:
            choices = ", ".join(presets) or "(none)"
            raise ValueError(f"{self.name} has no preset {preset!r}; choose from {choices}.")
        requested = (presets[preset] if preset else {}) | dict(parameters)
        stored = {name: parameter.default for name, parameter in self._parse_cell(INJECTED_TAG).items()}
        return stored | {str(name): self.get_parameter(name).convert_value(value) for name, value in requested.items()}

    def _parse_cell(self, tag: str) -> dict[str, Parameter]:
        """Parse the first cell that has `tag`."""
        sources = ["".join(cell["source"]) for cell in self.cells if tag in cell["metadata"].get("tags", [])]
        try:
            return parse_parameters(sources[0]) if sources else {}
        except (SyntaxError, ValueError):
            raise ValueError(f"The {tag} cell of {self.name} must hold only literals, such as seed = 0.") from None


def find_notebook(name: str) -> Notebook:
    """Return the notebook with that path or bundled name. A copy in the working directory takes precedence."""
    bundled = list_bundled_notebooks()
    for path in (Path(name), Path(f"{name}.ipynb")):
        if path.is_file() and (name not in bundled or path.suffix == ".ipynb"):
            return Notebook(name if name in bundled else path.stem, path)
    if name not in bundled:
        raise ValueError(f"Unknown notebook {name!r}; give a path, or choose from {', '.join(bundled)}.")
    return bundled[name]


def list_bundled_notebooks() -> dict[str, Notebook]:
    """Return the notebooks that ship with the package, by name, with the top-level ones first."""
    paths = [*sorted(_BUNDLED_DIRECTORY.glob("*.ipynb")), *sorted(_BUNDLED_DIRECTORY.glob("[!.]*/*.ipynb"))]
    names = [path.relative_to(_BUNDLED_DIRECTORY).with_suffix("").as_posix() for path in paths]
    return {name: Notebook(name, path) for name, path in zip(names, paths, strict=True)}


def create_project(directory: Path) -> Path:
    """Copy the bundled notebooks and their presets into `directory`, and return the path of the study template."""
    notebook_paths = [notebook.path for notebook in list_bundled_notebooks().values()]
    sources_by_target = {}
    for source in (*notebook_paths, *_BUNDLED_DIRECTORY.rglob("*.yaml")):
        target = directory / source.relative_to(_BUNDLED_DIRECTORY)
        sources_by_target[target.with_stem("my_study") if target.stem == "template" else target] = source
    if existing := [target for target in sources_by_target if target.exists()]:
        raise FileExistsError(f"{existing[0]} already exists; choose another directory.")
    for target, source in sources_by_target.items():
        store.write_text(target, source.read_text(encoding="utf-8"))
    return directory / "my_study.ipynb"
