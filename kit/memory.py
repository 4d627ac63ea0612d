"""Available main memory, so that work that does not fit raises `MemoryError` instead of killing the kernel."""

import sys
from pathlib import Path

import psutil

TRAINING_ADVICE = "Train an adapter or a smaller model, or use a GPU."
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROCESS_CGROUPS = Path("/proc/self/cgroup")


def get_available_memory() -> int:
    """Return the free bytes of RAM, within the limit of a container or a cluster job."""
    return int(min([psutil.virtual_memory().available, *_get_cgroup_headroom()]))


def check_available_memory(required_bytes: float, subject: str, advice: str) -> None:
    """Raise `MemoryError`, naming `subject` and giving `advice`, if `required_bytes` exceed free RAM and swap."""
    if sys.platform == "linux":
        free_bytes = min([psutil.virtual_memory().available + psutil.swap_memory().free, *_get_cgroup_headroom()])
    else:  # other systems allocate swap on demand
        free_bytes = psutil.virtual_memory().total
    if required_bytes > free_bytes:
        raise MemoryError(
            f"{subject} needs {required_bytes / 2**30:.1f} GiB of memory, "
            f"and {free_bytes / 2**30:.1f} are free. {advice}"
        )


def _get_cgroup_headroom() -> list[int]:
    """Return the memory limit of each enclosing cgroup (version 1 or 2), minus this process's RSS."""
    limits = []
    for line in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            cgroup = Path(path.lstrip("/"))
            limit_name = "memory.limit_in_bytes" if controllers else "memory.max"
            files = (_CGROUP_ROOT / controllers / ancestor / limit_name for ancestor in (cgroup, *cgroup.parents))
            limits += [file.read_text().strip() for file in files if file.exists()]
    return [int(limit) - psutil.Process().memory_info().rss for limit in limits if limit.isdigit()]
