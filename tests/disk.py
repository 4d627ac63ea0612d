"""A simulated full disk."""

from contextlib import contextmanager

import pytest


@contextmanager
def limit_file_size(byte_count):
    """Make writes past `byte_count` bytes of any file short, or fail. Python ignores the accompanying SIGXFSZ."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
