"""Keep a run's input files in its directory, each as it was when the kernel first read it."""

import os
import re
from pathlib import Path

from kit import credentials, hashing, store
from kit.batch import inputs

MAX_COPIED_BYTES = 50 * 10**6  # for one run; a file that does not fit in the remainder is recorded by its checksum

_WEIGHTS_NAME = re.compile(r"(adapter_|pytorch_)?model([-.].*)?\.(safetensors|bin)")
_UNLISTED_NAME = re.compile(r"(^|/)(\.|(model|dataset)s--)")  # hidden files and the hub's cache
_DOTENV_NAME = re.compile(r"\.env(\..*)?|.*\.env")


class Snapshot:
    """Copies input files to `inputs/` in `run_directory`. `key_variable` names a variable that holds a key."""

    def __init__(self, run_directory: Path, key_variable: object) -> None:
        self._directory = run_directory
        self._key_variable = key_variable
        self._remaining_bytes = MAX_COPIED_BYTES

    def list_inputs(self, path: Path) -> list[Path]:
        """Return the files to record for a file that is read, or for a path that a parameter names.

        Native code reads a model's weights, so any file of a model stands for all of them. A directory that exceeds the
        size limit is not listed, and its files are recorded only when they are read.
        """
        if path.is_file():
            return [path, *_list_model_files(path.parent)]
        files = [file for name, file in inputs.list_files(path).items() if not _UNLISTED_NAME.search(name)]
        is_small = sum(file.stat().st_size for file in files) <= self._remaining_bytes
        return files if is_small else _list_model_files(path)

    def add_file(self, path: Path, may_be_bundled: bool) -> store.JSONObject:
        """Copy a file if it is the user's own, fits and holds no key. Return its entry in the manifest."""
        source = path.resolve()
        if _DOTENV_NAME.fullmatch(path.name):  # each user has their own, so it is not compared either
            return {"checksum": None, "source": str(source)}
        entry = {"checksum": hashing.compute_checksum(path), "source": str(source)}
        for kind, root in get_dataset_roots().items():
            is_dataset = source.is_relative_to(root) and not Path.cwd().is_relative_to(root)
            if is_dataset and (kind != "bundled" or may_be_bundled):
                return entry | {"dataset": [kind, source.relative_to(root).as_posix()]}
        byte_count = 0 if path.suffix == ".py" else path.stat().st_size
        if byte_count > self._remaining_bytes or _list_model_files(path.parent):
            return entry
        if credentials.contains_key(content := path.read_bytes(), self._key_variable):
            return entry
        self._remaining_bytes -= byte_count
        copy_name = f"inputs/{entry['checksum']}/{path.name}"
        with store.atomic_write(self._directory / copy_name) as temporary_path:
            temporary_path.write_bytes(content)
        return entry | {"copy": copy_name}


def get_dataset_roots() -> dict[str, Path]:
    """Return this machine's directories of the data that is referred to by name, and never copied."""
    roots = {"KIT_DATA": os.environ.get("KIT_DATA"), "bundled": store.get_bundled_directory("data")}
    return {kind: Path(root).resolve() for kind, root in roots.items() if root}


def build_manifest(**entries: object) -> store.JSONObject:
    """Return the `inputs` entry of run.json, which by default has no input, and this process's directories."""
    return {
        "cwd": Path.cwd().as_posix(),
        "home": Path.home().as_posix(),
        "files": {},  # by name: `checksum`, the resolved path `source`, and possibly `copy` or `dataset`
        "writes": [],  # the files that the run wrote outside its directory
        "directories": [],  # those that must exist before the run
        "import_paths": [],
        "revisions": {},  # commits, by keys such as "model:gpt2@main"
    } | entries


def _list_model_files(directory: Path) -> list[Path]:
    """Return the files of a transformers or peft checkpoint, or none if `directory` is not one."""
    has_config = any((directory / name).is_file() for name in ("config.json", "adapter_config.json"))
    files = sorted(filter(Path.is_file, directory.glob("[!.]*"))) if has_config else []
    return files if any(_WEIGHTS_NAME.fullmatch(file.name) for file in files) else []
