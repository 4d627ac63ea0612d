import json

import numpy as np
import pandas as pd
import pytest
import torch

from kit import store
from kit.hooks import Add, Apply, ProjectOut, Replace, Span, load_edit
from tests import tiny
from tests.tiny import NAMES, PROMPTS

SITE, HEAD_SITE = "blocks.1.hook_resid_post", "blocks.1.attn.hook_z"
VALUES = torch.randn(6, 32, generator=torch.Generator().manual_seed(0))
EDITS = {
    "number": Add([SITE, "hook_embed"], np.float32(0.5), at=np.int64(-1)),
    "reversed array": Add(SITE, VALUES[0].numpy()[::-1], at=range(1, 2)),
    "trained vector": Add(SITE, VALUES[0].bfloat16().requires_grad_(), at=slice(1, None, 2)),
    "per row": Replace(SITE, VALUES, at=pd.Series(NAMES)),
    "per position": Replace(SITE, [np.ones((2, 32), int) * row for row in range(6)], at=np.array([[0, 1]] * 6)),
    "mixed positions": Add(SITE, 1, at=[None, "Bach", [0, -1], Span(chars=(3, 7)), Span(window=(1, 0)), slice(2)]),
    "by site": Replace([SITE, "hook_embed"], {SITE: VALUES, "hook_embed": VALUES[0].numpy()}, at=0),
    "one head": Add(HEAD_SITE, VALUES[0, :8].tolist(), heads=1),
    "heads per row": Replace(HEAD_SITE, 0, heads=[[0], None, (1, 2), np.array([3]), 2, range(2)]),
    "direction": ProjectOut(SITE, VALUES[0], at=Span(tokens="all")),
    "basis": ProjectOut(SITE, basis=VALUES[:3]),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_loaded_edit_gives_identical_logits(edit, tmp_path):
    lm = tiny.load("llama")
    edit.save(tmp_path / "edit.safetensors")
    loaded = load_edit(tmp_path / "edit.safetensors")
    assert type(loaded) is type(edit)
    expected = lm.forward(PROMPTS, edits=edit)
    assert torch.equal(lm.forward(PROMPTS, edits=loaded), expected)
    assert not torch.equal(lm.forward(PROMPTS), expected)


def test_format_1_loads_and_a_later_format_is_refused(tmp_path):
    span = {"text": "Ada", "chars": None, "occurrence": 1, "tokens": "all", "shift": 0, "window": [1, 0]}
    fields = {"class": "Add", "sites": [SITE], "heads": None}
    fields |= {"value": {"$type": "tensor", "$value": "0"}, "at": {"$type": "Span", "$value": span}}
    for version in (1, 2):
        store.save_tensors(tmp_path / str(version), "Edit", version, {"fields": json.dumps(fields)}, {"0": VALUES})
    edit = load_edit(tmp_path / "1")
    assert vars(edit).keys() == vars(Add(SITE)).keys()
    assert edit.at == Span("Ada", occurrence=1, tokens="all", window=(1, 0))
    assert torch.equal(edit.value, VALUES)
    with pytest.raises(ValueError, match="upgrade kit"):
        load_edit(tmp_path / "2")


def test_edit_with_code_is_refused(tmp_path):
    class Subtract(Add):
        def apply(self, x, value, tokens):
            return x - value

    for edit in (Apply(SITE, torch.relu), Subtract(SITE, 1)):
        with pytest.raises(TypeError, match="Python function"):
            edit.save(tmp_path / "edit.safetensors")
    assert not list(tmp_path.iterdir())
