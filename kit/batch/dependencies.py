"""Record what a sweep's run depended on, beyond its notebook and parameters, and detect when any of it has changed."""

import functools
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from kit import hashing, store
from kit.batch import audit, inputs

type Dependencies = dict[str, dict[str, str]]  # the `dependencies` entry of run.json: an identity by kind and name

_HUB_TIMEOUT_SECONDS = 5
_get_distributions_by_module = functools.cache(metadata.packages_distributions)


def collect_dependencies(
    accesses: audit.Accesses, model_names: Iterable[str], cwd: Path, excluded_paths: Sequence[Path]
) -> Dependencies:
    """Return the dependencies of a run that has ended.

    Args:
        accesses: What its kernel read and wrote.
        model_names: The models in its run.json. Native code reads a local model's weights, so `accesses` lacks them.
        cwd: The kernel's working directory. Paths inside it are stored as relative ones, so a project can be moved.
        excluded_paths: Absolute paths whose contents the run's key already identifies, or that are temporary.
    """
    hashes = {Path(name): content_hash for name, content_hash in accesses["read"].items()}
    hashes |= {cwd / name: "" for name in model_names if (cwd / name).is_dir()}
    distributions = [name for module in accesses["module"] for name in _get_distributions_by_module().get(module, [])]
    dependencies = {
        "code": accesses["code"],
        "packages": {name: metadata.version(name) for name in sorted(distributions)},
        "revisions": accesses["revision"],
        "variables": {"KIT_DATA": os.environ.get("KIT_DATA", "")},
        "files": {},
        "rewritten_files": {},  # read and then written, so the runs of one sweep are expected to see different versions
    }
    for path, content_hash in hashes.items():
        if path.exists() and not any(map(path.is_relative_to, excluded_paths)):
            name = (path.relative_to(cwd) if path.is_relative_to(cwd) else path).as_posix()
            kind = "rewritten_files" if str(path) in accesses["write"] else "files"
            dependencies[kind][name] = content_hash or inputs.hash_path(path)
    return dependencies


def list_current_runs(records: dict[str, store.JSONObject]) -> list[str]:
    """Return the keys of the runs whose dependencies are unchanged on this machine. Unknown ones count as changed."""
    get_identity = functools.cache(_get_identity)
    return [
        key
        for key, record in records.items()
        if "dependencies" in record
        and all(
            get_identity(kind, name) == identity
            for kind, identities in record["dependencies"].items()
            for name, identity in identities.items()
        )
    ]


def check_consistent(records: Iterable[store.JSONObject]) -> None:
    """Raise `InputChangedError` if two runs used different versions of kit, of a file or of a hub model."""
    identities: dict[str, str] = {}
    for record in records:
        for kind in ("code", "files", "revisions"):
            for name, identity in record.get("dependencies", {}).get(kind, {}).items():
                if identities.setdefault(f"{kind}/{name}", identity) != identity:
                    raise inputs.InputChangedError(name)


def _get_identity(kind: str, name: str) -> str | None:
    with suppress(OSError, metadata.PackageNotFoundError):
        match kind:
            case "code":
                return hashing.hash_package.__wrapped__()  # uncached, since a new kernel imports what is on disk now
            case "files" | "rewritten_files":
                return inputs.hash_path(Path(name))
            case "packages":
                return metadata.version(name)
            case "variables":
                return os.environ.get(name, "")
            case "revisions":
                return _fetch_commit(name) or Path(name).read_text().strip()
    return None


def _fetch_commit(reference_path: str) -> str | None:
    """Return the commit that the hub has for a cached branch or tag, or None if the hub is offline or unreachable."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if (reference := audit.HUB_REFERENCE.fullmatch(reference_path)) and reference["type"] == "model":
        with suppress(Exception):  # the transport's errors share no base class with the client's
            url = hf_hub_url(reference["repository"].replace("--", "/"), "config.json", revision=reference["revision"])
            return get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_SECONDS).commit_hash
    return None
