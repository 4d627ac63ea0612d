"""A temporary copy of the directory tree that a run's inputs came from, for a rerun or for a worker with its own disk.

A file's name is its absolute path on the original machine, and its copy is at that path under the workspace's root. The
kernel starts in the copy of the working directory, so relative paths need no change. Absolute paths are redirected as
each cell is compiled, so the stored notebook and parameters keep their original values.
"""

import ast
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kit import store

_PATTERN_START = re.compile(r"[*?\[{%]")  # of a glob or a format string


class Workspace(NamedTuple):
    """The fields are literals, since they are sent to the kernel as source code."""

    root: str  # empty if the kernel uses the real file system
    manifest: store.JSONObject  # from `snapshots.build_manifest`
    values: Sequence[str] = ()  # strings that are redirected although the manifest does not list them

    def locate_path(self, value: str) -> Path:
        """Return the path under `root` of a path as the original run wrote it."""
        path = Path(os.path.normpath(os.path.join(self.manifest["cwd"], self._expand_home(value))))
        return Path(self.root, *path.parts[1:])

    def get_cwd(self) -> Path:
        """Return the kernel's working directory."""
        return self.locate_path(".") if self.root else Path(self.manifest["cwd"])

    def get_name(self, path: Path) -> str:
        """Return the original absolute path of `path`, which need not be in the workspace."""
        return (Path("/", path.relative_to(self.root)) if self.contains_path(path) else path).as_posix()

    def contains_path(self, path: Path) -> bool:
        return bool(self.root) and path.is_relative_to(self.root)

    def add_file(self, value: str, source: bytes | Path) -> None:
        """Create a file from its content, or as a link to `source`, unless the workspace already has it."""
        path = self.locate_path(value)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(path):
            path.write_bytes(source) if isinstance(source, bytes) else path.symlink_to(source)

    def redirect_value(self, value: str) -> str:
        """Return `value` under `root` if it is an absolute path with which the name of an input or output starts."""
        if not (self.root and os.path.isabs(expanded := self._expand_home(value))):
            return value
        prefix = Path(os.path.normpath(_PATTERN_START.split(expanded)[0])).as_posix()
        prefix += "/" if prefix.count("/") == 1 else ""  # a top-level name must be complete
        names = [*self.manifest["files"], *self.manifest["writes"], *self.manifest["directories"]]
        if value in self.values or any(f"{name}/".startswith(prefix) for name in names):
            return str(self.locate_path(value)) + ("/" if value.endswith("/") else "")
        return value

    def activate(self) -> None:
        """Make this kernel use the workspace's files and modules, and the manifest's commits of hub models."""
        if self.root:
            sys.path[:0] = [str(self.locate_path(name)) for name in self.manifest["import_paths"]]
            sys.modules["IPython"].get_ipython().ast_transformers.append(self)
        if commits := self.manifest["revisions"]:
            import huggingface_hub as hub

            # transformers, peft and kit import these functions later, so they all get the pinned versions.
            for name in ("hf_hub_download", "snapshot_download", "try_to_load_from_cache", "resolve_revision"):
                for owner in (owner for owner in (hub, hub.HfApi) if hasattr(owner, name)):
                    setattr(owner, name, _pin_revision(getattr(owner, name), commits))

    def visit(self, tree: ast.AST) -> ast.AST:
        """Redirect a cell's string literals, except those that continue another string. IPython calls this."""
        nodes = list(ast.walk(tree))
        suffixes = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values[1:]}
        suffixes |= {node.right for node in nodes if isinstance(node, ast.BinOp)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in suffixes:
                node.value = self.redirect_value(node.value)
        return tree

    def _expand_home(self, value: str) -> str:
        return str(self.manifest["home"]) + value[1:] if value.startswith("~/") else value


def _pin_revision(function: Callable[..., object], commits: dict[str, str]) -> Callable[..., object]:
    """Wrap a function of huggingface_hub, so that it gets a commit in place of each branch or tag in `commits`."""

    @functools.wraps(function)
    def call_pinned(*args: object, **kwargs: object) -> object:
        call = inspect.signature(function).bind_partial(*args)
        options = call.arguments | kwargs
        key = f"{options.get('repo_type') or 'model'}:{options['repo_id']}@{options.get('revision') or 'main'}"
        if key in commits:
            (call.arguments if "revision" in call.arguments else kwargs)["revision"] = commits[key]
        return function(*call.args, **kwargs)

    return call_pinned
