"""Sixteen ways in which hook code is known to go wrong without an error."""

import copy
import dataclasses

import numpy as np
import pytest
import torch

import kit
from kit.hooks import Add, Apply, Span
from tests import tiny
from tests.tiny import NAMES, PROMPTS, assert_close

SITE = "blocks.1.hook_resid_post"
VECTOR = 5 * torch.randn(32, generator=torch.Generator().manual_seed(0))


def get_token_ids(results):
    return [result.token_ids for result in results]


def test_generate_positions_are_unaffected_by_padding(lm):
    assert get_token_ids(lm.generate(PROMPTS, 6, details=True)) == [
        tiny.generate_plain_greedy(lm.model, prompt, 6) for prompt in lm.encode(PROMPTS)
    ]


def test_negative_position_is_relative_to_its_row(lm):
    edits = [Add("blocks.0.hook_resid_post", VECTOR, at=-1)]
    assert_close(
        lm.read(PROMPTS, SITE, edits=edits), torch.cat([lm.read([prompt], SITE, edits=edits) for prompt in PROMPTS])
    )


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("call", ["read", "score", "generate", "forward"])
def test_failed_call_removes_hooks(lm, error, call):
    def raise_error(x):
        raise error

    before, arguments = tiny.list_hooks(lm.model), {"read": [SITE], "score": [["!"]]}.get(call, [])
    with pytest.raises(error):
        getattr(lm, call)(PROMPTS, *arguments, edits=[Add(SITE, VECTOR), Apply(SITE, raise_error)])
    with pytest.raises(ValueError, match="Unknown site"):
        getattr(lm, call)(PROMPTS, *arguments, edits=[Add(SITE, VECTOR), Add("nowhere", VECTOR)])
    assert tiny.list_hooks(lm.model) == before


def test_read_preserves_user_hooks_and_supports_nested_calls(lm):
    clean = lm.read(PROMPTS, SITE)
    with tiny.blocks(lm.model)[1].register_forward_hook(lambda module, args, output: output + 1):
        assert_close(lm.read(PROMPTS, SITE), clean + 1)
        assert_close(lm.read(PROMPTS, SITE), clean + 1)
    nested = Apply(SITE, lambda x: x + lm.read(PROMPTS[:1], SITE))
    assert_close(lm.read(PROMPTS, SITE, edits=[nested]), clean + clean[0])


def test_unexecuted_site_raises(lm):
    lm.model.unused = torch.nn.Identity()
    with pytest.raises(ValueError, match="never ran unused"):
        lm.read(PROMPTS, "unused")
    with pytest.raises(ValueError, match="never ran unused"):
        lm.read(PROMPTS, SITE, edits=[Add("unused", VECTOR)])
    with pytest.raises(ValueError, match="never ran unused"):
        lm.generate(PROMPTS, 2, edits=[Add("unused", VECTOR)])


def test_generate_applies_absolute_positions_with_kv_cache(lm):
    [prompt] = lm.encode(PROMPTS[:1])
    edits = [Add(SITE, VECTOR, at=len(prompt) + 1)]  # the second generated token
    [clean], [cached] = (
        get_token_ids(lm.generate([prompt], 6, details=True)),
        get_token_ids(lm.generate([prompt], 6, edits=edits, details=True)),
    )
    tiny.disable_kv_cache(lm)
    assert [cached] == get_token_ids(lm.generate([prompt], 6, edits=edits, details=True))
    assert cached[:2] == clean[:2]
    assert cached[2] != clean[2]


@pytest.mark.parametrize("at", [None, -1, slice(-1, None)])
def test_edit_steers_first_generated_token(lm, at):
    direction = 1000 * lm.model.get_output_embeddings().weight[77].detach()
    assert (
        get_token_ids(lm.generate(PROMPTS, 1, edits=[Add("unembed.hook_in", direction, at=at)], details=True))
        == [[77]] * 6
    )


@pytest.mark.parametrize("site", [SITE, "blocks.1.hook_attn_out"])  # a tensor, and a tuple
def test_edit_preserves_rows_of_tensor_and_tuple_outputs(lm, site):
    offsets = torch.arange(6.0)[:, None] * VECTOR
    assert_close(lm.read(PROMPTS, site, edits=[Add(site, offsets)]), lm.read(PROMPTS, site) + offsets)


def test_last_block_output_precedes_final_norm(lm):
    x = lm.read(PROMPTS, ["blocks.2.hook_resid_post", "unembed.hook_in"])
    decoder = lm.model.get_decoder()
    norm = decoder.norm if hasattr(decoder, "norm") else decoder.ln_f
    assert_close(norm(x["blocks.2.hook_resid_post"]).detach(), x["unembed.hook_in"])
    assert not torch.allclose(*x.values(), atol=0.1)


@pytest.mark.parametrize("bos", [True, False])
def test_encode_adds_bos_as_tokenizer_does(bos):
    lm = kit.load(tiny.build("gpt2"), tokenizer=tiny.tokenizer(bos))
    assert lm.tokens("Hi").token.tolist() == ["<s>"] * bos + ["Hi"]
    assert lm.encode([""]) == [[0]]


def test_tokens_keep_spaces_before_punctuation():
    tokenizer = copy.deepcopy(tiny.tokenizer(bos=False))
    tokenizer.add_tokens([" ?"])
    tokenizer.clean_up_tokenization_spaces = True
    tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output = True
    lm = kit.load(tiny.build("gpt2", vocab_size=len(tokenizer)), tokenizer=tokenizer)
    assert lm.tokens("Hi ?").token.tolist() == ["Hi", " ?"]


def test_encode_gives_chat_one_bos_and_continues_prefill(lm):
    chat = [{"role": "user", "content": "Hi"}]
    rendered, prefilled = lm.encode([chat, [*chat, {"role": "assistant", "content": "It is"}]])
    assert lm.tokenizer.decode(rendered) == "<s>[user] Hi</s>[assistant]"
    assert lm.tokenizer.decode(prefilled) == "<s>[user] Hi</s>[assistant] It is"


@pytest.mark.parametrize("name", ["Ada Lovelace", "Dvořák", "孔子", "911", "O'Keeffe Jr.", "A\u00a0B"])
def test_span_tokens_decode_to_mention(lm, name):
    prompt = f"In what  year was {name} born?"
    selected = lm.tokens(prompt, at=Span(name, tokens="all")).query("selected")
    assert lm.tokenizer.decode(selected.id.tolist()).strip() == name


def test_score_includes_token_merged_with_prompt(lm):
    assert len(lm.encode(["it is Paris"])[0]) == len(lm.encode(["it is "])[0])
    assert_close(lm.score(["it is "], ["Paris", "Rome"]), lm.score(["it is"], [" Paris", " Rome"]))
    assert_close(lm.score(["it is Pa"], ["ris"]), lm.score(["it is"], [" Paris"]))
    with pytest.raises(ValueError, match="is empty"):
        lm.score(["it is"], [" Paris", ""])


@pytest.mark.parametrize("temperature", [0, 1])
def test_generate_is_independent_of_batch_tokens(lm, temperature):
    texts = []
    for lm.batch_tokens in (1, 16, 2048):
        texts.append(lm.generate(PROMPTS, 10, edits=[Add(SITE, VECTOR, at=NAMES)], temperature=temperature))
    assert texts[0] == texts[1] == texts[2]


def test_read_stops_early_and_stores_only_requested_tokens(lm, monkeypatch):
    token_counts = [tiny.record_token_counts(lm, block, monkeypatch) for block in tiny.blocks(lm.model)]
    x = lm.read(PROMPTS, SITE, at=NAMES)
    prefixes = {
        tuple(prompt[: i + 1])
        for prompt, [end] in zip(lm.encode(PROMPTS), lm.positions(PROMPTS, NAMES), strict=True)
        for i in range(end + 1)
    }
    assert token_counts == [[len(prefixes)], [len(prefixes)], []]  # two of three blocks, and each distinct prefix once
    assert x.untyped_storage().nbytes() == 6 * 32 * 4
    assert not x.requires_grad


def test_generate_ignores_checkpoint_sampling_defaults(lm):
    lm.model.generation_config.update(repetition_penalty=5.0, top_k=2, do_sample=True, temperature=0.1)
    results = lm.generate(["Hi"] * 4000, 1, temperature=0.5, details=True)
    expected = (tiny.plain_logits(lm.model, lm.encode(["Hi"])[0])[-1] / 0.5).softmax(-1).numpy()
    frequencies = np.bincount(np.ravel(get_token_ids(results)), minlength=len(expected)) / 4000
    assert (np.abs(frequencies - expected) < 4.5 * np.sqrt(expected / 4000) + 1e-3).all()
    assert dataclasses.astuple(results[0].decoding) == (1, 0.5, None, None, 0, None)
