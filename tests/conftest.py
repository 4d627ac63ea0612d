import logging.handlers
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("kit", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("kit")


@pytest.fixture(autouse=True)
def _isolate_directories(monkeypatch):
    """No test writes to the user's cache or run directories. Those of all tests would take 8 GB, so each is deleted."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        monkeypatch.setenv("KIT_CACHE", str(Path(directory, "cache")))
        monkeypatch.setenv("KIT_RUN_DIR", str(Path(directory, "run")))
        yield


@pytest.fixture(autouse=True)
def _reject_logged_deprecations():
    """transformers logs many of its deprecations, which pytest's warning filters do not see."""
    logger, handler = logging.getLogger("transformers"), logging.handlers.BufferingHandler(capacity=10**6)
    logger.addHandler(handler)
    yield
    logger.removeHandler(handler)
    assert not [record.getMessage() for record in handler.buffer if "deprecated" in record.getMessage()]


@pytest.fixture(params=["gpt2", "llama"])
def lm(request):
    """A tiny model with absolute positions, and one with rotary positions."""
    from tests import tiny

    return tiny.load(request.param)


@pytest.fixture
def papers_data():
    if not os.environ.get("KIT_DATA"):
        pytest.skip("set KIT_DATA to the directory of the papers' data")
    return Path(os.environ["KIT_DATA"])
