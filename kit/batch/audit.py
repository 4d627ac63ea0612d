"""Log the files that a kernel writes and reads, through Python's audit events.

The writes determine what `--overwrite` removes. The reads determine when a sweep's run is stale, and what a rerun
needs. Each entry is appended before its operation, so the log of a killed kernel is complete. Native code and
subprocesses are not observed.
"""

import json
import os
import re
import sys
import sysconfig
import threading
from collections import defaultdict
from contextlib import suppress
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any, Literal

from kit import cache, hashing, store
from kit.batch import inputs, snapshots, workspaces

LOG_NAME = ".kit-accesses.jsonl"
HUB_REFERENCE = re.compile(r".*/(?P<type>model|dataset)s--(?P<repository>[^/]+)/refs/(?P<revision>.+)")
_HUB_CACHE = re.compile(r"/(model|dataset)s--[^/]+/")
_INSTALLED_MODULE = re.compile(r"/(?:site|dist)-packages/(\w+)([^/]*)")
_SYSTEM_DIRECTORIES = ("/dev", "/etc", "/proc", "/sys", "/usr", "/Library", "/System")
_IGNORED_VARIABLES = ("HF_HOME", "IPYTHONDIR", "MPLCONFIGDIR", "WINDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME")

# An output is a write inside the run directory, by relative path. A read is the first access to a file outside the
# caches and the Python installation. A module is an installed top-level package. The last three make up the manifest.
type AccessKind = Literal["output", "write", "read", "module", "revision", "code", "origin", "input", "directory"]
type Accesses = dict[AccessKind, store.JSONObject]  # for each kind, details such as a content hash, by name


class AccessLogger:
    """Appends the current process's file accesses to the log in `run_directory`, from its creation until exit.

    Args:
        run_directory: An absolute path.
        input_strings: Strings such as those in the parameters. The paths among them are inputs, read or not.
        key_variable: The name of a variable that holds a key.
        workspace: The fields of the kernel's `Workspace`.
    """

    def __init__(
        self, run_directory: str, input_strings: list[str], key_variable: object, workspace: tuple[Any, ...]
    ) -> None:
        self._directory = Path(run_directory)
        self._workspace = workspaces.Workspace(*workspace)
        self._snapshot = snapshots.Snapshot(self._directory, key_variable)
        self._logged: set[tuple[AccessKind, str]] = set()
        self._new_directories: set[Path] = set()
        self._thread_state = threading.local()
        roots = [sys.prefix, sys.base_prefix, sysconfig.get_path("stdlib"), *_SYSTEM_DIRECTORIES]
        roots += filter(None, map(os.environ.get, _IGNORED_VARIABLES))
        paths = [*map(Path, roots), *Path.home().glob(".*"), cache.get_cache_directory(), Path(cache.__file__).parent]
        self._ignored_roots = [root for root in map(Path.resolve, paths) if not Path.cwd().is_relative_to(root)]
        sys.addaudithook(self._handle_event)
        self._workspace.activate()
        self._thread_state.is_logging = True
        self._append_entry("code", "kit", hashing.hash_package())
        import_paths = [self._workspace.get_name(Path(entry)) for entry in sys.path if os.path.isabs(entry)]
        self._append_entry("origin", "", self._workspace.manifest | {"files": {}, "import_paths": import_paths})
        for value in inputs.find_input_paths([*map(self._workspace.redirect_value, input_strings)], self._directory):
            with suppress(PermissionError):  # the notebook raises it, if it reads that file
                self._log_input(Path(os.path.abspath(os.path.expanduser(value))), may_be_bundled=False)
        del self._thread_state.is_logging

    def _handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.rename", "os.mkdir") or isinstance(arguments[0], int) or vars(self._thread_state):
            return
        self._thread_state.is_logging = True  # logging opens files too
        try:
            path = Path(os.path.abspath(os.fsdecode(arguments[0])))
            if event == "os.mkdir":
                self._new_directories |= set() if os.path.exists(path) else {path}
            elif event == "os.rename":
                self._log_rename(path, Path(os.path.abspath(os.fsdecode(arguments[1]))))
            elif arguments[2] & os.O_TRUNC or (arguments[2] & os.O_CREAT and not path.exists()):
                self._log_write(path)
            elif arguments[2] & os.O_WRONLY:
                self._log_write(path, is_output=False)  # appending to an existing file does not make it an output
            else:
                with suppress(FileNotFoundError, PermissionError):  # the operation itself raises the error, if any
                    self._log_read(path, may_be_bundled=os.path.isabs(arguments[0]))
        finally:
            del self._thread_state.is_logging

    def _log_rename(self, source: Path, target: Path) -> None:
        self._new_directories.add(target)
        for name in inputs.list_files(source):
            self._log_write(target / name)
        if HUB_REFERENCE.fullmatch(target.as_posix()):
            self._append_entry("revision", target.as_posix(), source.read_text().strip())

    def _log_write(self, path: Path, is_output: bool = True) -> None:
        for candidate in (path, path.resolve()):
            if is_output and candidate.is_relative_to(self._directory):
                return self._append_entry("output", candidate.relative_to(self._directory).as_posix())
        name = self._workspace.get_name(path)
        if self._workspace.contains_path(path) and path.is_symlink() and name in self._workspace.manifest["files"]:
            raise RuntimeError(f"A rerun does not overwrite the input {name}; pass another path with -p.")
        parent = next((item for item in path.parents if self._new_directories.isdisjoint([item, *item.parents])), path)
        is_user_path = self._is_user_path(path) and "__pycache__" not in path.parts
        self._append_entry("write", str(path), [name, self._workspace.get_name(parent)] if is_user_path else None)

    def _log_read(self, path: Path, may_be_bundled: bool) -> None:
        if path.suffix == ".pyc":
            with suppress(ValueError):
                path = Path(source_from_cache(path))
        if module := _INSTALLED_MODULE.search(path.as_posix()):
            if module[2] in ("", ".py"):  # not a package's metadata, which libraries read without importing it
                self._append_entry("module", module[1])
        elif HUB_REFERENCE.fullmatch(path.as_posix()) and path.is_file():
            self._append_entry("revision", path.as_posix(), path.read_text().strip())
        elif self._logged.isdisjoint({("read", str(path)), ("write", str(path))}) and self._is_user_path(path):
            if path.is_file():
                self._log_input(path, may_be_bundled)
                self._append_entry("read", str(path), inputs.hash_path(path))
            else:
                self._check_original(path, None)

    def _log_input(self, path: Path, may_be_bundled: bool) -> None:
        if path.is_dir():
            self._append_entry("directory", self._workspace.get_name(path))
        elif not self._new_directories.isdisjoint(path.parents):  # native code wrote it during this run
            return
        for file in self._snapshot.list_inputs(path):
            name = self._workspace.get_name(file)
            if self._logged.isdisjoint({("input", name), ("write", str(file))}):
                entry = self._snapshot.add_file(file, may_be_bundled)
                if "copy" in entry:
                    self._append_entry("output", entry["copy"])
                self._check_original(file, entry["checksum"])
                self._append_entry("input", name, entry)

    def _check_original(self, path: Path, checksum: str | None) -> None:
        """Raise `RuntimeError` if a rerun reads an input outside its workspace, and that is missing or has changed."""
        entry = self._workspace.manifest["files"].get(path.as_posix())
        if entry and entry["checksum"] != checksum:
            raise RuntimeError(
                f"{path} is missing or has changed, and the notebook computes that path, so the rerun cannot redirect "
                f"it. Put the original there; its copy in the run directory is {entry.get('copy', 'absent')}."
            )

    def _is_user_path(self, path: Path) -> bool:
        target, roots = path.resolve(), (self._directory, *self._ignored_roots)
        return not (_HUB_CACHE.search(target.as_posix()) or any(map(target.is_relative_to, roots)))

    def _append_entry(self, kind: AccessKind, name: str, value: object = "") -> None:
        # A download updates a hub reference after reading it, so every access is logged, and the last one counts.
        if kind == "revision" or (kind, name) not in self._logged:
            with open(self._directory / LOG_NAME, "a", encoding="utf-8") as file:
                file.write("\n" + json.dumps([kind, name, value]))
            self._logged.add((kind, name))


def read_accesses(run_directory: Path) -> Accesses:
    """Return the entries that an `AccessLogger` has written."""
    accesses: Accesses = defaultdict(dict)
    with suppress(FileNotFoundError):
        for line in (run_directory / LOG_NAME).read_bytes().splitlines():
            with suppress(ValueError):  # a line that a full disk truncated
                kind, name, value = json.loads(line)
                accesses[kind][name] = value
    return accesses


def export_manifest(accesses: Accesses) -> store.JSONObject | None:
    """Return the `inputs` entry of run.json, or None if the kernel did not start."""
    if not (origin := accesses["origin"].get("")):
        return None
    commits = {
        f"{match['type']}:{match['repository'].replace('--', '/')}@{match['revision']}": accesses["revision"][match[0]]
        for match in filter(None, map(HUB_REFERENCE.fullmatch, accesses["revision"]))
    }
    module_directories = {parent for name in accesses["input"] if name.endswith(".py") for parent in Path(name).parents}
    writes = {path: names for path, names in accesses["write"].items() if names and os.path.isfile(path)}
    replaced_names = {name for path, (name, _) in writes.items() if path not in accesses["read"]}  # were never inputs
    return dict(origin) | {
        "files": {
            name: entry for name, entry in accesses["input"].items() if "copy" in entry or name not in replaced_names
        },
        "writes": [name for name, _ in writes.values()],
        "directories": sorted({*accesses["directory"], *(parent for _, parent in writes.values())}),
        "import_paths": [name for name in dict.fromkeys(origin["import_paths"]) if Path(name) in module_directories],
        "revisions": commits | origin["revisions"],  # a rerun reads no reference that it has pinned
    }
