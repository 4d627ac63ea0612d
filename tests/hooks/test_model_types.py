"""Every causal model type of the installed transformers gives what plain transformers gives, or is refused."""

from unittest import mock

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import kit
from kit.hooks import Add, scheduler, speculation
from tests import tiny
from tests.hooks.model_types import UNBUILDABLE, build_model
from tests.tiny import assert_close

pytestmark = pytest.mark.filterwarnings("ignore")  # these come from transformers' own model code

MODEL_TYPES = [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in UNBUILDABLE]
PROMPTS = [[0, 40, 41, 42, 43, 44, 45, 46, 47], [0, 40, 41, 90, 91], [0, 70]]
OPTION = [200, 201]
NEW_TOKEN_COUNTS = [1, 3, 3]  # the longest row leaves the batch first
# By type, the refusal. Each of these is compared with transformers as far as it is accepted.
REFUSED = {
    **dict.fromkeys(("blt", "xlm", "xlnet"), "not a causal language model"),
    **dict.fromkeys(("cpmant", "prophetnet"), "tokens depend on later ones"),
}


def test_at_least_90_percent_of_model_types_work():
    assert len(REFUSED.keys() & MODEL_TYPES) <= 0.1 * len(MODEL_TYPES)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_model_type_equals_plain_transformers(model_type):
    model = build_model(model_type)
    if model_type in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[model_type]):
            compare_with_transformers(model)
    else:
        compare_with_transformers(model)


def compare_with_transformers(model):
    lm = kit.load(model, tokenizer=tiny.tokenizer())
    compare_generation(lm)
    compare_sites(lm)
    logprobs = [tiny.plain_logits(model, ids + OPTION).log_softmax(-1)[-3:-1] for ids in PROMPTS]
    expected = torch.stack([row[[0, 1], OPTION].sum() for row in logprobs])
    assert_close(lm.score(PROMPTS, [[OPTION]] * len(PROMPTS))[:, 0], expected)


def compare_generation(lm):
    """Decode with correct drafts, where the model allows them, and one token at a time, as on a GPU."""
    expected = [tiny.generate_plain_greedy(lm.model, *row) for row in zip(PROMPTS, NEW_TOKEN_COUNTS, strict=True)]
    drafts = {(*ids, new_ids[0]): new_ids[1:] for ids, new_ids in zip(PROMPTS, expected, strict=True)}
    patches = [mock.patch.object(scheduler, "should_speculate", return_value=False)]
    if lm.capabilities.verifies_drafts:
        patches.append(mock.patch.object(speculation.Drafter, "draft_tokens", lambda _, ids, __: drafts[tuple(ids)]))
    for patch in patches:
        with patch:
            results = lm.generate(PROMPTS, 3, stop=[lambda text: True, None, None], details=True)
        assert [result.token_ids for result in results] == expected


def compare_sites(lm):
    activations = lm.read(PROMPTS, lm.sites, at=1)
    for prefix in (site.removesuffix("attn_out") for site in lm.sites if site.endswith("hook_attn_out")):
        summands = [activations[prefix + suffix] for suffix in ("resid_pre", "attn_out", "mlp_out")]
        assert_close(sum(summands), activations[prefix + "resid_post"])

    for site in (site for site in lm.sites if site.endswith("hook_pattern")):  # a sink may take some of the weight
        assert not activations[site][..., 2:].any() or lm.capabilities.bidirectional
        assert 0 < activations[site].sum(-1).min() <= activations[site].sum(-1).max() < 1 + 1e-4
    if site := next((site for site in lm.sites if site.endswith("hook_resid_mid")), None):
        vector, output_site = torch.arange(lm.d_model) / lm.d_model, site.replace("_mid", "_post")
        edits = Add(site, vector), Add(site.replace("resid_mid", "attn_out"), vector)
        assert_close(*(lm.read(PROMPTS[1:2], output_site, edits=edit) for edit in edits))

    # A lone site also takes the optimisations that skip the rest of the model.
    block_outputs = [site for site in lm.sites if site.endswith("hook_resid_post")]
    site = block_outputs[0] if block_outputs else lm.sites[0]
    with torch.no_grad():
        states = lm.model(torch.tensor(PROMPTS[1:2]), output_hidden_states=True, use_cache=False).hidden_states
    actual = lm.read(PROMPTS, site, at=1)[1]
    assert_close(actual, activations[site][1])
    if block_outputs:  # some types leave the embeddings out of `hidden_states`
        assert any(torch.allclose(actual, state[0, 1], atol=1e-4 * float(actual.abs().max())) for state in states)
