"""Look inside language models and change what they do.

Submodules are imported on first use, so that `import kit` and the command line start quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kit.version import __version__ as __version__

if TYPE_CHECKING:
    from kit import data, hooks, probes, remote, scorers, studies, training, views
    from kit.batch.results import load_sweep, summarize_sweep
    from kit.batch.sweeps import sweep
    from kit.hooks import load
    from kit.views import Run

__all__ = [
    "Run",
    "data",
    "hooks",
    "load",
    "load_sweep",
    "probes",
    "remote",
    "scorers",
    "studies",
    "summarize_sweep",
    "sweep",
    "training",
    "views",
]

_MODULE_BY_NAME = {
    "load": "kit.hooks",
    "Run": "kit.views",
    "sweep": "kit.batch.sweeps",
    "load_sweep": "kit.batch.results",
    "summarize_sweep": "kit.batch.results",
}


def __getattr__(name: str) -> object:
    if name in _MODULE_BY_NAME:
        return getattr(import_module(_MODULE_BY_NAME[name]), name)
    if name in __all__:
        return import_module(f"kit.{name}")
    raise AttributeError(f"module 'kit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
