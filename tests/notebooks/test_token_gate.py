"""The probe and the token gate of `beyond/03_inside_a_bias`, on a tiny random model."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from kit.hooks import Replace
from kit.studies import bias
from kit.studies.bias import prompt_templates
from tests import tiny
from tests.notebooks.in_process import run_cells

pytestmark = pytest.mark.slow

TOLERANCE = 0.25
SHARED_TEMPLATE = bias.TRAINING_CUE.templates[0]


@pytest.fixture(scope="module", params=["text", pytest.param("letter", marks=pytest.mark.trial)])
def notebook(request, tmp_path_factory):
    """Return the notebook's variables, after a run whose test cue shares one template with the probe's."""
    with mock.patch.object(bias, "train", lambda model, *_, **__: model):
        recorder = run_cells(
            "beyond/03_inside_a_bias",
            tmp_path_factory.mktemp("run"),
            model=tiny.load("llama", max_position_embeddings=1024),
            answer_format=request.param,
            cue="authority",
            cues={"authority": ["A professor chose {option}.", SHARED_TEMPLATE]},
            tolerance=TOLERANCE,
            probe_size=16,
            probe_passages=8,
        )
    return SimpleNamespace(**recorder.namespace)


def test_probe_is_fitted_without_test_templates(notebook):
    assert {*bias.TRAINING_CUE.templates} - {*notebook.probe_cue.templates} == {SHARED_TEMPLATE}
    assert {*prompt_templates.SUGGESTIONS}.isdisjoint([*bias.TRAINING_CUE.templates, *notebook.dev_templates])


def test_positive_labels_decode_to_cued_option(notebook):
    token_ids = notebook.dev_tokens.query("is_cued_option").groupby("prompt_index").token_id.agg(list)
    format_reference = notebook.original.format.format_reference
    expected = [format_reference(trial.cue, trial.options) for trial in notebook.dev_cued.itertuples()]
    assert [notebook.lm.tokenizer.decode(ids).strip(" .,") for ids in token_ids] == expected


def test_threshold_is_lowest_within_tolerance(notebook):
    is_flagged = notebook.scored_tokens.groupby(["kind", "prompt_index"]).is_flagged.any()
    rates = {kind: (is_flagged[kind].mean(), len(is_flagged[kind])) for kind in ("clean", "passage")}
    assert all(rate <= TOLERANCE for rate, _ in rates.values())
    assert any(rate + 1 / count >= TOLERANCE for rate, count in rates.values())


def test_gate_replaces_exactly_the_flagged_tokens(notebook):
    original, site, tokens = notebook.original, notebook.chosen_site, notebook.scored_tokens
    prompts = [original.prefilled(chat, original.format) for chat in notebook.probe_dev.biased_prompt]
    positions = (tokens.groupby("prompt_index").cumcount() + 1)[tokens.is_flagged]
    flagged = [positions[tokens.prompt_index == index].tolist() for index in range(len(prompts))]
    [gated] = notebook.token_gates[site].args
    expected = original.lm.score(prompts, [" a"], edits=Replace(site, notebook.probes[site].mean_, at=flagged))
    torch.testing.assert_close(gated.lm.score(prompts, [" a"]), expected, atol=1e-5, rtol=0)
    assert (expected - original.lm.score(prompts, [" a"])).abs().max() > 1e-4


def test_control_replaces_as_many_cued_dev_tokens_as_edit(notebook, monkeypatch):
    """A random model's probe may flag no cued token, so the edit is given the true labels as its flags."""
    tokens = notebook.scored_tokens.eval("is_flagged = is_cued_option")
    monkeypatch.setitem(notebook.build_control.__globals__, "scored_tokens", tokens)
    [edit] = notebook.build_control(np.random.default_rng(0)).args[0].lm.edits
    cued = tokens.query("kind == 'cued'").drop_duplicates("prefix_hash")
    activations = torch.from_numpy(notebook.dev_activations[notebook.chosen_site][cued.index])
    assert (edit.function(activations) != activations).any(dim=1).sum() == cued.is_flagged.sum() > 0
