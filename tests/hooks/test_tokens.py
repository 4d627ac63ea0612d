"""Tokenising prompts, decoding generated tokens, and the containers that arguments come in."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from tokenizers import processors
from transformers import LlamaTokenizer

import kit
from kit.hooks import Add, Edit, Replace
from tests import tiny
from tests.tiny import PROMPTS, assert_close


class ForceTokens(Edit):
    """Makes the model continue a prefix of `ids` with the rest of them."""

    def __init__(self, ids):
        super().__init__("lm_head", at=slice(-1, None))
        self.ids = torch.tensor(ids)

    def apply(self, x, value, tokens):
        return torch.zeros_like(x).scatter(1, self.ids[tokens.positions + 1, None], 1)


def force_text(tokenizer, prompt, new_ids, **options):
    lm = kit.load(tiny.build("llama", vocab_size=len(tokenizer)), tokenizer=tokenizer)
    edit = ForceTokens(lm.encode(prompt)[0] + new_ids)
    return lm.generate(prompt, len(new_ids), edits=edit, **options)[0]


@pytest.mark.parametrize("prefill", ["Answer: ", "Answer:\n\n", "", "Answer #"])
def test_prefill_keeps_whitespace_that_template_trims(prefill):
    lm = tiny.load("llama")
    lm.tokenizer = copy.deepcopy(lm.tokenizer)
    lm.tokenizer.chat_template = "<s>{% for m in messages %}{{ m.role }}:\n\n{{ m.content | trim }}</s>{% endfor %}"
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": prefill}]
    text = f"user:\n\nHi</s>assistant:\n\n{prefill}"
    assert lm.encode(chat) == lm.encode(text)
    assert_close(lm.score(chat, ["Rome"]), lm.score(text, ["Rome"]))


def test_text_that_starts_with_bos_gets_no_second_one():
    lm = tiny.load("llama")
    assert lm.encode(["<s>Hi Rome", "<s>", "<s><s>"]) == [*lm.encode("Hi Rome"), [0], [0, 0]]
    assert lm.positions("<s>Hi Rome", "Rome") == lm.positions("Hi Rome", "Rome")


def test_appended_eos_is_not_part_of_prompt_or_option():
    plain, tokenizer = tiny.load("llama"), copy.deepcopy(tiny.tokenizer())
    specials = [("<s>", 0), ("</s>", 1)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=specials)
    lm = kit.load(plain.model, tokenizer=tokenizer)
    assert lm.encode(["Hi", "Hi</s>"]) == plain.encode(["Hi", "Hi</s>"])
    assert_close(lm.score(PROMPTS, [" Paris", " Rome</s>"]), plain.score(PROMPTS, [" Paris", " Rome</s>"]))


@pytest.mark.parametrize("prompt", ["a é", "a 中文", "a 🙂", "a b", "a \N{REPLACEMENT CHARACTER}"])
def test_byte_fallback_continuation_after_multibyte_character(prompt):
    pieces = ["<s>", "</s>", "<unk>", "▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])
    for continuation in "ü;a", " b;a":
        new_ids = tokenizer.encode(prompt + continuation)[len(tokenizer.encode(prompt)) :]
        assert force_text(tokenizer, prompt, new_ids) == continuation
        assert force_text(tokenizer, prompt, new_ids, stop=";") == continuation.removesuffix(";a")


def test_generated_text_keeps_only_special_tokens_that_mark_thinking():
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(["[THINK]", "[/THINK]", "<|channel|>", "<|tool|>"], special_tokens=True)
    new_ids = tokenizer.encode("[THINK]Hi[/THINK]<|channel|><|tool|> Rome<s></s>", add_special_tokens=False)
    assert force_text(tokenizer, "Hi", new_ids) == "[THINK]Hi[/THINK]<|channel|> Rome"
    assert force_text(tokenizer, "Hi", new_ids, stop="<|tool|>") == "[THINK]Hi[/THINK]<|channel|>"


@pytest.mark.parametrize("convert", [np.array, torch.tensor, iter, lambda values: pd.Series(values, [2, 0, 1])])
def test_seeds_in_any_container_are_one_per_row(convert):
    lm, seeds = tiny.load("llama"), [3, 9, 3]
    texts = lm.generate(["Hi"] * 3, 5, temperature=1, seed=convert(seeds))
    assert texts == lm.generate(["Hi"] * 3, 5, temperature=1, seed=seeds)
    assert texts[0] == texts[2] != texts[1]


def test_arrays_and_columns_equal_lists():
    lm, site = tiny.load("llama"), "blocks.0.hook_resid_post"
    ids = lm.encode(PROMPTS[:2])
    assert lm.encode(pd.Series(PROMPTS[:2], [1, 0])) == lm.encode([list(np.array(row)) for row in ids]) == ids
    stops = [lm.generate("Hi", 5)[0][-1], "never"]
    assert lm.generate("Hi", 5, stop=np.array(stops)) == lm.generate("Hi", 5, stop=set(stops)) != lm.generate("Hi", 5)
    vector = pd.Series(range(32), range(100, 132))
    change = lm.read("Hi", site, at=torch.tensor(-1), edits=Add(site, vector)) - lm.read("Hi", site)
    assert_close(change[0], torch.arange(32.0))


@pytest.mark.parametrize("values", [pd.DataFrame({"Hi": ["a", "b"]}), {"Hi": "a"}, {"Hi"}, b"Hi"], ids=type)
def test_container_that_does_not_iterate_over_rows_is_rejected(values):
    lm, classifier = tiny.load("llama"), tiny.classifier()
    calls = [
        ("prompts", lambda: lm.generate(values)),
        ("prompts", lambda: lm.generate([values] if isinstance(values, bytes) else values)),
        ("options", lambda: lm.score("Hi", values)),
        ("options", lambda: lm.score("Hi", [values])),
        ("at", lambda: lm.positions("Hi", values)),
        ("heads", lambda: lm.forward("Hi", edits=Replace("blocks.0.attn.hook_z", 0, heads=values))),
        ("texts", lambda: classifier.logits(values)),
        ("texts", lambda: classifier.logits([values])),
    ]
    for name, call in calls:
        with pytest.raises(TypeError, match=f"`{name}.*got a {type(values).__name__}"):
            call()
