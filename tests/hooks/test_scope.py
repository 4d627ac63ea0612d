"""What a call changes on the model: under interrupts, threads, dropout and gradient checkpointing."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.checkpoint import checkpoint

from kit.hooks import Add, Apply, Replace, scope
from kit.studies import codebook
from tests import tiny
from tests.tiny import PROMPTS, assert_close

SITE = "blocks.0.hook_resid_post"


def interrupt_call(call, event_index):
    """Raise KeyboardInterrupt at one trace event of the code that attaches and removes hooks. Return if it did."""
    events = count()

    def trace_frame(frame, event, argument):
        code = frame.f_code
        is_traced = code.co_filename == scope.__file__ or code.co_name.startswith("register_forward")
        if not (is_traced or code.co_qualname == "Runner.__enter__") or code.co_name == "disable_dropout":
            return None
        is_locked = scope._lock._is_owned() and event == "line" and frame.f_lineno in lock_lines
        if not is_locked and next(events) == event_index:
            raise KeyboardInterrupt
        return trace_frame

    # A real signal is not handled between the end of a `with` body and the lock's release, where a line event is.
    with open(scope.__file__) as source:
        lock_lines = {number for number, line in enumerate(source, 1) if "with _lock" in line}
    previous = sys.gettrace()
    sys.settrace(trace_frame)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("method", ["generate", "logits"])
def test_interrupt_at_any_statement_leaves_model_unchanged(method):
    if method == "generate":
        lm = tiny.load("gpt2", num_hidden_layers=1)
        call = partial(lm.generate, "Hi", 2, edits=Add("blocks.0.hook_resid_pre", 1.0))
    else:
        lm = tiny.classifier("gpt2", num_hidden_layers=1)
        call = partial(lm.logits, "Hi", edits=Add(SITE, 1.0))
    call()
    hooks, dropout = tiny.list_hooks(lm.model), lm.model.transformer.drop.train()
    for event_index in count():
        was_interrupted = interrupt_call(call, event_index)
        assert (tiny.list_hooks(lm.model), lm.model.config.pad_token_id, dropout.training) == (hooks, None, True)
        if not was_interrupted:
            break
    assert event_index > 50


def test_classifier_call_outlasts_overlapping_call_in_other_thread():
    classifier = tiny.classifier("gpt2")
    expected = classifier.logits(PROMPTS[:2])
    classifier.model.train()
    first_started, second_started, first_finished = (threading.Event() for _ in range(3))

    def compute_logits(started, resume):
        def wait_for_other_thread(x):
            started.set()
            assert resume.wait(timeout=30)
            return x

        return classifier.logits(PROMPTS[:2], edits=Apply(SITE, wait_for_other_thread))

    with ThreadPoolExecutor(2) as executor:
        first = executor.submit(compute_logits, first_started, second_started)
        first.add_done_callback(lambda future: first_finished.set())
        assert first_started.wait(timeout=30)
        second = executor.submit(compute_logits, second_started, first_finished)
    assert_close(first.result(), expected)
    assert_close(second.result(), expected)
    assert classifier.model.config.pad_token_id is None
    assert all(module.training for module in classifier.model.modules())


def test_dropout_added_after_loading_is_off_until_model_is_in_training_mode():
    lm = tiny.load("llama")
    get_peft_model(lm.model, LoraConfig(lora_dropout=0.5, init_lora_weights=False, target_modules=["v_proj"]))
    flags = [module.training for module in lm.model.modules()]
    scores, logits = lm.score(PROMPTS, [" Rome"]), lm.forward(PROMPTS)
    assert [module.training for module in lm.model.modules()] == flags
    lm.model.train()
    assert not torch.equal(lm.forward(PROMPTS), logits)
    lm.model.eval()
    assert torch.equal(lm.score(PROMPTS, [" Rome"]), scores)
    assert torch.equal(lm.forward(PROMPTS), logits)


def compute_weight_gradients(lm):
    vector = torch.ones(32, requires_grad=True)
    edits = [Replace("blocks.1.attn.hook_z", 0, heads=3), Add("blocks.1.hook_attn_out", vector, at=-1)]
    lm.model.train()
    lm.score(PROMPTS, [" Rome"], edits=edits, gradients=True).sum().backward()
    return torch.cat([weight.grad.flatten() for weight in (vector, *lm.model.parameters())])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_edits_hold_under_gradient_checkpointing(use_reentrant):
    lm, calls = tiny.load("llama"), []
    lm.model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    lm.score(PROMPTS, [" Rome"])
    tiny.blocks(lm.model)[2].input_layernorm.register_forward_pre_hook(
        lambda module, args: calls.append(torch._C._current_graph_task_id() >= 0)
    )
    assert_close(compute_weight_gradients(lm), compute_weight_gradients(tiny.load("llama")))
    assert any(calls), "an unedited block is still recomputed in the backward pass"
    assert all(block.gradient_checkpointing for block in tiny.blocks(lm.model))


def test_edit_inside_other_checkpointing_is_rejected():
    lm = tiny.load("llama")
    block = tiny.blocks(lm.model)[1]
    block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    with pytest.raises(ValueError, match="activation checkpointing"):
        compute_weight_gradients(lm)


def test_codebook_finetune_is_equal_under_gradient_checkpointing(tmp_path):
    lm, site = tiny.load("llama"), "blocks.1.hook_mlp_out"
    model, corpus = codebook.attach(lm, [site], n_codes=8, k=2), lm.encode(PROMPTS)
    finetune = partial(codebook.finetune, model, corpus, steps=2, learning_rate=1e-2)
    expected = finetune(checkpoint=tmp_path / "plain").codebooks[site].codes.detach()
    lm.model.activation_checkpointing_enable()
    assert_close(finetune(checkpoint=tmp_path / "checkpointed").codebooks[site].codes.detach(), expected)
    assert not torch.equal(expected, model.codebooks[site].codes)
