"""`apply_edits` on a plain transformers model gives what the engine gives."""

from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

import kit
from kit.hooks import Add, Apply, Edit, ProjectOut, Replace, apply_edits
from tests import tiny
from tests.tiny import PROMPTS, assert_close

SITE, HEAD_SITE = "blocks.1.hook_resid_post", "blocks.1.attn.hook_z"
VECTORS = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
EDITS = [
    Add(["blocks.0.hook_resid_pre", SITE], VECTORS[:1].numpy()),
    ProjectOut(SITE, basis=VECTORS[1:], at=slice(None)),
    Replace(HEAD_SITE, 0, heads=[0, 2]),
    Apply("blocks.2.mlp.hook_post", lambda x: x.clamp(max=0.1)),
]


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox", "opt"])
def test_forward_equals_engine_at_every_site(family):
    lm = tiny.load(family, **{"ffn_dim": 48, "word_embed_proj_dim": 32} if family == "opt" else {})
    ids, hooks = torch.tensor(lm.encode(PROMPTS[:1] * 2)), tiny.list_hooks(lm.model)
    unedited = lm.model(ids).logits
    for site in lm.sites:
        if "hook_pattern" not in site and not site.startswith(("blocks.0", "blocks.2")):
            edit = Apply(site, lambda x: x.flip(-1))
            with apply_edits(lm.model, edit):
                logits = lm.model(ids).logits
            assert_close(logits.detach(), lm.forward(ids, edits=edit).detach())
            assert not logits.allclose(unedited, atol=1e-3)
    assert tiny.list_hooks(lm.model) == hooks


def test_generation_equals_engine_with_padding_beams_and_pipeline(lm):
    edited, prompts = lm.with_edits(EDITS), PROMPTS[:3]
    expected = edited.generate(prompts, 6, details=True)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=lm.tokenizer.backend_tokenizer, pad_token="</s>", padding_side="left"
    )
    inputs = tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 1}
    pipeline = transformers.pipeline("text-generation", lm.model, tokenizer=lm.tokenizer, device="cpu")
    with apply_edits(pipeline.model, EDITS), ThreadPoolExecutor(1) as thread:
        greedy = thread.submit(lm.model.generate, **inputs, **options).result()
        beam_options = {"num_beams": 3, "length_penalty": 0, "return_dict_in_generate": True, "output_scores": True}
        beams = lm.model.generate(**inputs, **options, **beam_options)
        [piped] = pipeline(prompts[0], return_tensors=True, **options)
    width = inputs["input_ids"].shape[1]
    assert greedy[:, width:].tolist() == [generation.token_ids for generation in expected]
    assert piped["generated_token_ids"][-6:] == expected[0].token_ids
    assert [generation.text for generation in expected] != lm.generate(prompts, 6)
    assert_close(beams.sequences_scores, edited.score(prompts, beams.sequences[:, None, width:].tolist())[:, 0])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_gradients_equal_engine_after_value_updates(checkpointing):
    lm = tiny.load("llama")
    ids, vector = torch.tensor(lm.encode(PROMPTS[:1])), VECTORS[0].double().requires_grad_()
    edits, parameters = [Add("blocks.1.hook_mlp_out", vector), *EDITS], [vector, lm.model.get_input_embeddings().weight]
    if checkpointing:
        lm.model.activation_checkpointing_enable()
    with apply_edits(lm.model, edits):
        lm.model.train()
        lm.model(ids, use_cache=False).logits.sum().backward()
        torch.optim.SGD([vector], lr=0.1).step()
        loss = lm.model(ids, use_cache=False).logits.square().mean()
    assert all(module.training for module in lm.model.modules())
    actual = torch.autograd.grad(loss, parameters)
    expected = torch.autograd.grad(lm.forward(ids, edits=edits).square().mean(), parameters)
    for gradient, expected_gradient in zip(actual, expected, strict=True):
        assert_close(gradient, expected_gradient)


def test_peft_model_and_classifier_take_edits():
    lm, classifier = tiny.load("llama"), tiny.classifier()
    ids, edit = torch.tensor(lm.encode(PROMPTS[:1])), Add("model.layers.0.mlp", VECTORS[0])
    model = peft.get_peft_model(lm.model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    with torch.no_grad(), apply_edits(model, edit):
        logits = model(ids).logits
    assert_close(logits, kit.load(model, tokenizer=lm.tokenizer).forward(ids, edits=edit).detach())
    edits = [Add("bert.encoder.layer.0", VECTORS[0]), EDITS[2]]
    with torch.no_grad(), apply_edits(classifier.model, edits):
        logits = classifier.model(**classifier.tokenizer(PROMPTS[:1], return_tensors="pt")).logits
    assert_close(logits, classifier.logits(PROMPTS[:1], edits=edits))


def test_nested_blocks_and_engine_calls_see_the_edits_and_store_nothing(lm):
    edits = [EDITS[0], Replace("blocks.1.hook_mlp_out", 0)]
    expected, fresh = lm.score(PROMPTS, " Paris", edits=edits), kit.load(lm.model, tokenizer=lm.tokenizer)
    with apply_edits(lm.model, edits[0]), apply_edits(lm.model, edits[1]):
        assert_close(fresh.score(PROMPTS, " Paris"), expected)
        assert fresh.fingerprint() is None
    assert fresh.sites == lm.sites


def test_hooks_are_removed_after_an_interrupt(lm):
    hooks = tiny.list_hooks(lm.model)
    with pytest.raises(KeyboardInterrupt), apply_edits(lm.model, EDITS):
        raise KeyboardInterrupt
    assert tiny.list_hooks(lm.model) == hooks


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Add(SITE, 1, at=-1), "every position"),
        (Add(SITE, 1, at=slice(1, None)), "every position"),
        (Add(SITE, VECTORS[:2]), "for all rows"),
        (Add(SITE, [VECTORS[:2]]), "for all rows"),
        (Replace(HEAD_SITE, 0, heads=[[1]]), "for all rows"),
        (Edit(SITE), "may depend on rows"),
        (Add("model.layers", 1), "never ran"),
        (Add("blocks.9.hook_resid_post", 1), "Unknown site"),
    ],
)
def test_unsupported_edit_is_refused_before_any_hook_is_attached(edit, message):
    model = tiny.build("llama")
    hooks = tiny.list_hooks(model)
    with pytest.raises(ValueError, match=message), apply_edits(model, [EDITS[0], edit]):
        pytest.fail("The block must not start.")
    assert tiny.list_hooks(model) == hooks
