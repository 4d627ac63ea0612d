"""Real checkpoints against plain transformers and TransformerLens, to 1e-4 of each tensor's largest magnitude."""

import pandas as pd
import pytest
import torch

import kit
from kit.hooks import Add, compute_patching_effects
from tests import tiny
from tests.tiny import NAMES, PROMPTS, assert_close

pytestmark = pytest.mark.real
SITE = "blocks.5.hook_resid_post"
CLEAN, CORRUPTED = (f"When {name} and John went out, John gave a drink to" for name in ("Mary", "Anna"))
OPTIONS = [" Mary", " Anna"]
only_gpt2 = pytest.mark.parametrize("name", ["gpt2"], indirect=True)


@pytest.fixture(scope="module", params=["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def lm(name):
    return kit.load(name, device="cpu")


@pytest.fixture(scope="module")
def bridge(name):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(name, device="cpu")


@torch.no_grad()
def test_activations_and_logits_equal_transformers(lm):
    sites = [f"blocks.{i}.hook_resid_pre" for i in range(lm.n_layers)] + ["unembed.hook_in"]
    activations, logits = lm.read(PROMPTS, sites, at=slice(None), pool="none"), lm.forward(PROMPTS)
    scores = lm.score(PROMPTS, [" the"])
    for row, prompt in enumerate(PROMPTS):
        expected = lm.model(**lm.tokenizer(prompt, return_tensors="pt"), output_hidden_states=True)
        assert_close(logits[row, : expected.logits.shape[1]], expected.logits[0])
        assert_close(scores[row], expected.logits[0, -1].log_softmax(-1)[lm.tokenizer.encode(" the")])
        for site, state in zip(sites, expected.hidden_states, strict=True):
            assert_close(activations[site][row], state[0])


def test_generate_greedy_text_equals_transformers(lm):
    for prompt, text in zip(PROMPTS[:5], lm.generate(PROMPTS[:5], 12), strict=True):
        inputs = lm.tokenizer(prompt, return_tensors="pt")
        expected = lm.model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs.input_ids.shape[1] :]
        assert text == lm.tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.lens
@torch.no_grad()
def test_named_sites_equal_transformer_lens(lm, bridge):
    prompts = lm.encode(PROMPTS)
    assert len(lm.sites) == 11 * lm.n_layers + 2
    activations_by_model = [
        model.read(prompts, lm.sites, at=slice(None), pool="none") for model in (lm, kit.load(bridge))
    ]
    for row, ids in enumerate(prompts):
        logits, cache = bridge.run_with_cache(torch.tensor([ids]))
        assert_close(lm.forward([ids]), logits)
        for site in lm.sites:
            expected = cache[site][0]
            if site.endswith("hook_pattern"):  # [heads, queries, keys]
                expected = torch.nn.functional.pad(expected.transpose(0, 1), (0, max(map(len, prompts)) - len(ids)))
            for activations in activations_by_model:
                assert_close(activations[site][row], expected)


@pytest.mark.lens
def test_bridge_matches_plain_model_under_edits(lm, bridge):
    prompts, wrapped, before = lm.encode(PROMPTS), kit.load(bridge), tiny.list_hooks(bridge)
    at = lm.positions(PROMPTS, NAMES)
    edits = [Add(SITE, lm.read(["Rome is old"], SITE)[0], at=at), Add("blocks.3.attn.hook_z", 0.5, heads=1)]
    edits += [
        Add("blocks.2.hook_resid_mid", torch.arange(lm.d_model) % 3),
        Add("blocks.4.attn.hook_k", 1, at=at, heads=1),
    ]
    assert_close(
        wrapped.score(prompts, [" Paris", " New York"], edits=edits),
        lm.score(prompts, [" Paris", " New York"], edits=edits),
    )
    assert wrapped.generate(prompts, 6, edits=edits) == lm.generate(prompts, 6, edits=edits) != lm.generate(prompts, 6)
    assert tiny.list_hooks(bridge) == before


@only_gpt2
@pytest.mark.lens
@torch.no_grad()
def test_patching_effects_equal_transformer_lens(lm, bridge):
    from transformer_lens import patching

    clean, corrupted = torch.tensor(lm.encode([CLEAN, CORRUPTED])).split(1)
    [first], [second] = lm.encode(OPTIONS)
    clean_logits, cache = bridge.run_with_cache(clean)
    high, low = (logits[0, -1, first] - logits[0, -1, second] for logits in (clean_logits, bridge(corrupted)))

    def compute_effect(logits):
        return (logits[0, -1, first] - logits[0, -1, second] - low) / (high - low)

    for patch, suffix, axis in [
        (patching.get_act_patch_resid_pre, "hook_resid_pre", "pos"),
        (patching.get_act_patch_attn_head_out_all_pos, "attn.hook_z", "head"),
    ]:
        effects = compute_patching_effects(lm, CLEAN, CORRUPTED, OPTIONS, f"blocks.9.{suffix}").effect
        cells = pd.DataFrame({"layer": 9, axis: range(len(effects))})
        expected = patch(bridge, corrupted, cache, compute_effect, index_axis_names=None, index_df=cells)
        assert effects.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


@only_gpt2
@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_head_grid_finds_the_name_movers(lm, method):
    sites = [f"blocks.{layer}.attn.hook_z" for layer in (9, 10, 11)]
    table = compute_patching_effects(lm, CLEAN, CORRUPTED, OPTIONS, sites, method, at=-1).sort_values("effect")
    heads = [f"{site.split('.')[1]}.{head}" for site, head in zip(table.site, table["head"], strict=True)]
    assert set(heads[:2]) == {"10.7", "11.10"}
    assert {"9.9", "9.6", "10.0"} <= set(heads[-4:]), heads
