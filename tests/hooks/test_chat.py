"""Chat templates: their options, and the tokenizer that a model and its copies use."""

import copy
import json

import pytest

import kit
from kit import provenance
from tests import tiny

CHAT = [{"role": "user", "content": "Hi"}]
TEMPLATE = (
    "\n{% macro begin() %}{{ persona | default('nobody') }}{% endmacro %}{{ begin() }}"
    "{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}(no thinking){% endif %}{% endif %}"
)


@pytest.fixture
def tokenizer():
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def render_text(lm, chat=CHAT):
    return lm.tokenizer.decode(lm.encode([chat])[0])


def test_chat_options_equal_template_arguments_in_every_derived_model(tokenizer):
    options = {"enable_thinking": False, "persona": 'Zoë\'s "%}"\n\\ ☕'}
    expected = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True, **options)
    lm = kit.load(tiny.build("llama"), tokenizer=tokenizer, chat_options=options)
    for derived in lm, lm.copy(), lm.with_edits([]), kit.load(lm.model, tokenizer=lm.tokenizer):
        assert render_text(derived) == expected
    assert tokenizer.chat_template == TEMPLATE
    assert lm.fingerprint() != kit.load(lm.model, tokenizer=tokenizer).fingerprint()
    overridden = kit.load(lm.model, tokenizer=lm.tokenizer, chat_options={"enable_thinking": True})
    assert render_text(overridden) == expected.removesuffix("(no thinking)")


def test_chat_options_are_recorded_and_saved(tokenizer, tmp_path):
    tiny.build("llama").save_pretrained(tmp_path)
    lm = kit.load(tmp_path, tokenizer=tokenizer, chat_options={"enable_thinking": False})
    details = provenance.Provenance().export_inputs()["models"][str(tmp_path)]
    assert json.loads(details["chat_options"]) == {"enable_thinking": False}
    lm.tokenizer.save_pretrained(tmp_path)
    assert render_text(kit.load(tmp_path)).endswith("(no thinking)")


@pytest.mark.parametrize("name", ["enable_thinkng", "messages", "m"])
def test_chat_option_that_template_never_reads_is_rejected(tokenizer, name):
    with pytest.raises(ValueError, match=f"'{name}'.*it takes enable_thinking, persona"):
        kit.load(tiny.build("llama"), tokenizer=tokenizer, chat_options={name: False})


def test_assigned_tokenizer_reaches_copies_but_not_the_original(tokenizer):
    original = tiny.load("llama")
    lm = original.with_edits([])
    lm.tokenizer = tokenizer
    assert lm.copy().tokenizer is tokenizer
    assert original.tokenizer is original.copy().tokenizer is tiny.tokenizer()
    with pytest.raises(AttributeError, match=r"kit\.load"):
        lm.model = tiny.build("gpt2")
