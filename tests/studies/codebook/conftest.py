import pytest

from kit.studies import codebook
from tests import tiny


@pytest.fixture
def model():
    """A model with random codebooks: one per head in block 1, and a single group on block 2's MLP."""
    return codebook.attach(tiny.load("llama"), ["blocks.1.attn.hook_z", "blocks.2.hook_mlp_out"], n_codes=40, k=3)
