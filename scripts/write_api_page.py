"""Write docs/api.md from each public module's `__all__` and the first paragraph of each docstring.

Usage: python -m scripts.write_api_page
"""

import ast
import inspect
import itertools
from functools import cached_property
from importlib import import_module
from pathlib import Path

from scripts.repository import ROOT

API_PAGE = ROOT / "docs/api.md"
PUBLIC_MODULES = (
    "kit",
    "kit.hooks",
    "kit.probes",
    "kit.scorers",
    "kit.data",
    "kit.views",
    "kit.remote",
    "kit.training",
    "kit.store",
    "kit.studies.numeric",
    "kit.studies.codebook",
    "kit.studies.codebook.tokfsm",
    "kit.studies.bias",
    "kit.studies.contrastive",
)
INTRODUCTION = """# The API

This page lists every public name. Anything else in `kit` is internal, and may change between releases.

Each name's docstring gives its arguments, shapes and result: type `kit.hooks.Span?` in a notebook, or call `help`. The
examples in docstrings assume that `kit`, `torch`, `numpy as np` and `pandas as pd` are imported, and that
`lm = kit.load("HuggingFaceTB/SmolLM2-135M-Instruct")`. The pages on the [engine](engine.md), [data](data.md) and each
study explain how the names fit together.
"""


def list_exports(module):
    """Yield the name and value of each export that is not a module, and of each class's public members."""
    for name in sorted(module.__all__, key=str.casefold):
        value = getattr(module, name)
        if not inspect.ismodule(value):
            yield name, value
        if inspect.isclass(value):
            yield from ((f"{name}.{member_name}", member) for member_name, member in list_members(value, module))


def list_members(cls, module):
    """Return the public methods and properties that `cls` defines, or inherits from a class of ours that is private."""
    exported_bases = [base for base in cls.__mro__[1:] if base.__name__ in module.__all__]
    documented_elsewhere = {ancestor for base in exported_bases for ancestor in base.__mro__}
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("kit") and base not in documented_elsewhere:
            members |= {name: getattr(cls, name) for name in vars(base) if not name.startswith("_")}
    return [(name, member) for name, member in sorted(members.items()) if is_own_routine(member)]


def is_own_routine(member):
    """Return whether `member` is a property, or a method of ours rather than one that a library generates."""
    if isinstance(member, property | cached_property):
        return True
    return inspect.isroutine(member) and (getattr(member, "__module__", None) or "").startswith("kit")


def get_docstring(module, name, value):
    """Return a name's docstring. A constant's is the string that follows its assignment."""
    if inspect.isclass(value) or is_own_routine(value):
        return inspect.getdoc(value) or ""
    for path in Path(module.__file__).parent.glob("*.py"):
        for statement, successor in itertools.pairwise(ast.parse(path.read_text(encoding="utf-8")).body):
            is_definition = ast.unparse(statement).removeprefix("type ").startswith((f"{name} =", f"{name}:"))
            if is_definition and isinstance(successor, ast.Expr):
                return inspect.cleandoc(ast.literal_eval(successor.value))
    return ""


def extract_summary(docstring):
    return " ".join(docstring.partition("\n\n")[0].split()).replace("|", r"\|")


def build_page():
    lines = [INTRODUCTION]
    for module in map(import_module, PUBLIC_MODULES):
        lines += [f"## {module.__name__}\n", f"{extract_summary(module.__doc__)}\n", "| Name | Summary |\n|---|---|"]
        for name, value in list_exports(module):
            lines.append(f"| `{name}` | {extract_summary(get_docstring(module, name, value))} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    API_PAGE.write_text(build_page(), encoding="utf-8")
