"""`compute_gradients` against zero tensors added by hand, and relative depths."""

import pytest
import torch

from kit.hooks import Add, RowError, Span
from tests import tiny
from tests.tiny import NAMES, PROMPTS

OPTIONS = [" Paris", " Rome Anna"]
HEAD_SITES = [f"blocks.{layer}.attn.hook_z" for layer in range(3)]
RESIDUAL_SITES = [f"blocks.{layer}.hook_resid_pre" for layer in range(3)]


@pytest.fixture(scope="module")
def lm():
    return tiny.load("llama")


def compute_margin(scores):
    return scores[:, 0] - scores[:, 1]


def test_compute_gradients_returns_one_gradient_per_site_and_row(lm):
    perturbation = torch.zeros(len(PROMPTS), 3, 4, 8, requires_grad=True)  # [n, layers, heads, d_head]
    edits = [Add(site, perturbation[:, layer], at=-1) for layer, site in enumerate(HEAD_SITES)]
    compute_margin(lm.score(PROMPTS, OPTIONS, edits=edits, gradients=True)).sum().backward(inputs=[perturbation])
    with torch.no_grad():
        gradients = lm.compute_gradients(PROMPTS, HEAD_SITES, compute_margin, options=OPTIONS)
    assert torch.equal(torch.stack(list(gradients.values()), dim=1), perturbation.grad)
    assert all(parameter.grad is None for parameter in lm.model.parameters())


def test_compute_gradients_summed_over_sites_matches_one_tied_vector(lm):
    spans = [Span(name, tokens="all") for name in NAMES]
    perturbation = torch.zeros(len(PROMPTS), lm.d_model, requires_grad=True)
    scores = lm.score(PROMPTS, OPTIONS, edits=Add(RESIDUAL_SITES, perturbation, at=spans), gradients=True)
    [expected] = torch.autograd.grad(compute_margin(scores).sum(), perturbation)
    gradients = lm.compute_gradients(PROMPTS, RESIDUAL_SITES, compute_margin, spans, options=OPTIONS)
    assert torch.equal(sum(reversed(gradients.values())), expected)  # autograd adds the deepest site first


def test_compute_gradients_shared_matches_one_vector_for_all_rows(lm):
    def compute_objective(logits):
        return logits[:, :2].softmax(-1)[..., 5].mean().log()

    site, at = RESIDUAL_SITES[1], slice(1, None)
    perturbation = torch.zeros(lm.d_model, requires_grad=True)
    logits = lm.forward(PROMPTS, edits=Add(site, perturbation, at=at))
    [expected] = torch.autograd.grad(compute_objective(logits), perturbation)
    assert torch.equal(lm.compute_gradients(PROMPTS, site, compute_objective, at, shared=True), expected)


@pytest.mark.parametrize("shared", [False, True])
def test_compute_gradients_is_batch_invariant(lm, shared):
    options = [[" Paris", f" {name}"] for name in NAMES]
    arguments = PROMPTS, RESIDUAL_SITES[1], compute_margin, NAMES
    expected = lm.compute_gradients(*arguments, options=options, shared=shared)
    tiny.assert_close(lm.compute_gradients(*arguments, options=options, shared=shared, batch_size=4), expected)


def test_compute_gradients_rejects_objective_that_mixes_rows(lm):
    with pytest.raises(ValueError, match=r"objective must return shape \[6\], got \[\]"):
        lm.compute_gradients(PROMPTS, RESIDUAL_SITES[1], torch.mean, options=OPTIONS)


def test_compute_gradients_reports_row_index_in_whole_input(lm):
    with pytest.raises(RowError, match="Row 2: 'year' does not occur") as raised:
        lm.compute_gradients(PROMPTS, RESIDUAL_SITES[1], compute_margin, "year", options=OPTIONS, batch_size=2)
    assert (raised.value.row, raised.value.reason) == (2, "'year' does not occur in 'Hi'.")


def test_depths_round_half_up_and_cover_at_least_one_block():
    lm = tiny.load("gpt2", num_hidden_layers=30)
    assert [lm.get_layer_at_depth(depth) for depth in (0, 0.15, 0.75, 1)] == [0, 5, 23, 30]
    assert lm.get_blocks_between([0.75, 1]) == range(23, 30)
    assert lm.get_blocks_between([0.999, 1]) == range(29, 30)
    with pytest.raises(ValueError, match=r"from 0 to 1, got 1\.5"):
        lm.get_layer_at_depth(1.5)
    with pytest.raises(ValueError, match="rising pair"):
        lm.get_blocks_between([1, 0])
