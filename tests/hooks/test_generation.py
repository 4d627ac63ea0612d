"""Generation equals transformers' own `generate`, whichever name the installed release gives the KV cache."""

import pytest
import torch
from transformers import CONFIG_MAPPING, LlamaForCausalLM

import kit
from tests import tiny
from tests.tiny import PROMPTS

LOOPED_OVERRIDES = tiny.GATED | {"head_dim": 8, "n_input_layers": 1, "n_output_layers": 1}
CASES = [
    *((family, {}) for family in tiny.FAMILIES),
    ("openai-gpt", {}),  # has no cache
    # From transformers 5.27, these take the cache only as `cache=`. Dory also adds cache layers of its own.
    ("ergo", tiny.GATED),
    ("dory", LOOPED_OVERRIDES),
    ("dory", LOOPED_OVERRIDES | {"recurrent_kv_cache_mode": "last_loop"}),
]


@pytest.mark.parametrize(("family", "overrides"), CASES)
def test_generate_greedy_tokens_equal_transformers(family, overrides):
    if family not in tiny.FAMILIES and family not in CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {family}")
    lm = tiny.load(family, **overrides)
    for ids, result in zip(lm.encode(PROMPTS), lm.generate(PROMPTS, 10, details=True), strict=True):
        inputs = torch.tensor([ids])
        expected = lm.model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=10, do_sample=False)
        assert result.token_ids == expected[0, len(ids) :].tolist()


@pytest.mark.parametrize("ignored_input_length", ["any", "one token"])
def test_generate_is_uncached_if_model_ignores_cache(ignored_input_length):
    class CacheIgnoringModel(LlamaForCausalLM):
        def forward(self, input_ids, cache=None, **kwargs):
            if ignored_input_length == "any" or input_ids.shape[1] == 1:
                return super().forward(input_ids)
            return super().forward(input_ids, **kwargs, **{cache_keyword: cache})

    base_model = tiny.build("llama")
    cache_keyword = kit.hooks.runner.get_cache_keyword(base_model)
    lm = kit.load(CacheIgnoringModel(base_model.config), tokenizer=tiny.tokenizer())
    results = lm.generate(PROMPTS[:3], 4, details=True)
    expected = [tiny.generate_plain_greedy(lm.model, ids, 4) for ids in lm.encode(PROMPTS[:3])]
    assert [result.token_ids for result in results] == expected
