"""Measure kit's overhead on one short prompt, where it has no computation to skip."""

import torch

from tests.benchmarks.harness import Case, Comparison, create_peer_factory, load_cpu_model
from tests.tiny import assert_close

PROMPT = "The Louvre is in the city of"
CONTINUATION = " Paris"  # one token
NEW_TOKENS = 20


@torch.no_grad()
def score_with_transformers(lm):
    ids = lm.tokenizer(PROMPT + CONTINUATION, return_tensors="pt").input_ids
    logits = lm.model(ids[:, :-1], logits_to_keep=1, use_cache=False).logits
    return logits.log_softmax(-1)[..., ids[0, -1]]


def generate_with_transformers(lm):
    inputs = lm.tokenizer(PROMPT, return_tensors="pt")
    ids = lm.model.generate(
        **inputs, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=lm.tokenizer.eos_token_id
    )
    new_ids = ids[0, inputs.input_ids.shape[1] :]
    return [lm.tokenizer.decode(new_ids, skip_special_tokens=True)]


def assert_same_text(actual, expected):
    assert actual == expected


def build_short_prompt(model_name, large):
    lm = load_cpu_model(model_name)
    if large:
        return Comparison(
            f"Generate {NEW_TOKENS} tokens for one short prompt",
            lambda: lm.generate(PROMPT, NEW_TOKENS),
            {"transformers": create_peer_factory(generate_with_transformers, lm)},
            assert_same_text,
            repeat_count=4,
        )
    return Comparison(
        "Score one short prompt",
        lambda: lm.score(PROMPT, [CONTINUATION]),
        {"transformers": create_peer_factory(score_with_transformers, lm)},
        assert_close,
        repeat_count=25,
    )


CASES = {"short_prompt": Case(build_short_prompt, target_ratio=1 / 1.1)}
