"""NaN and infinity are an error that names the row that causes them."""

import pytest
import torch

import kit
from kit.hooks import Add, Apply, RowError
from tests import tiny

SITE, LAST_SITE = "blocks.0.hook_resid_post", "blocks.2.hook_resid_post"
PROMPTS = [f"The capital of France is {word}" for word in ("big", "old", "near", "far")]
OPTIONS = [" Paris", " Rome Anna"]


def compute_margin(scores):
    return scores[:, 0] - scores[:, 1]


CALLS = {
    "read": lambda lm: lm.read(PROMPTS, LAST_SITE),
    "score": lambda lm: lm.score(PROMPTS, OPTIONS),
    "generate": lambda lm: lm.generate(PROMPTS, 3),
    "forward": lambda lm: lm.forward(PROMPTS),
    "gradients": lambda lm: lm.compute_gradients(PROMPTS, SITE, compute_margin, options=OPTIONS),
}


def select_row(row, position):
    return [position if index == row else None for index in range(len(PROMPTS))]


@pytest.mark.parametrize("row", [0, 2])
@pytest.mark.parametrize("call", CALLS)
def test_nan_from_edit_names_its_row_in_packed_batch(call, row):
    lm = tiny.load("llama").with_edits(Apply(SITE, torch.sqrt, at=select_row(row, -1)))
    with pytest.raises(RowError, match=f"Row {row}: .*not finite.*float32"):
        CALLS[call](lm)


@pytest.mark.parametrize("call", CALLS)
def test_float16_overflow_names_its_row(call):
    lm = kit.load(tiny.build("llama").half(), tokenizer=tiny.tokenizer())
    with pytest.raises(RowError, match=r"Row 3: .*dtype='float32'"):
        CALLS[call](lm.with_edits(Add(SITE, 1e5, at=select_row(3, -2))))


def test_nan_in_decode_step_names_its_row():
    lm = tiny.load("llama")
    position = len(lm.encode(PROMPTS)[1]) + 1
    with pytest.raises(RowError, match="Row 1"):
        lm.generate(PROMPTS, 4, edits=Apply(SITE, torch.sqrt, at=select_row(1, position)))


def test_nan_that_later_edit_hides_from_last_token_is_rejected():
    attention_sites = [f"blocks.{layer}.attn.hook_z" for layer in (1, 2)]
    edits = [Apply(SITE, torch.sqrt, at=select_row(2, 1)), Apply(attention_sites, torch.nan_to_num)]
    with pytest.raises(RowError, match="Row 2"):
        tiny.load("llama").score(PROMPTS, OPTIONS, edits=edits)


@pytest.mark.parametrize("shared", [False, True])
def test_nan_gradient_of_finite_activations_names_its_row(shared):
    singular = Apply("blocks.1.hook_resid_post", lambda x: x + (x * 0).sqrt(), at=select_row(2, -1))
    with pytest.raises(RowError, match="Row 2: the gradients"):
        tiny.load("llama").compute_gradients(
            PROMPTS, SITE, compute_margin, options=OPTIONS, shared=shared, edits=singular
        )


def test_logit_of_minus_infinity_is_valid():
    lm = tiny.load("llama")
    ban = Apply("lm_head", lambda logits: logits.index_fill(1, torch.tensor([7]), -torch.inf))
    assert lm.score(["Hi"], [[[7], [8]]], edits=ban).isfinite().tolist() == [[False, True]]


@pytest.mark.parametrize("model_type", ["bert", "gpt2"])
def test_classifier_names_row_with_nan(model_type):
    classifier = tiny.classifier(model_type).with_edits(Apply(SITE, torch.sqrt, at=select_row(2, 1)))
    with pytest.raises(RowError, match="Row 2"):
        classifier.logits(PROMPTS)
    with pytest.raises(RowError, match="Row 2"):
        classifier.forward(classifier.encode_texts(PROMPTS))
    with pytest.raises(RowError, match="Row 2"):
        classifier.read(PROMPTS, "blocks.1.hook_resid_post", at=0)
