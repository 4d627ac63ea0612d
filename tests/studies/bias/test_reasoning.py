"""The format `text_cot`, which generates a chain of thought and then scores the options."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

from kit.remote import Reply
from kit.studies import bias
from kit.studies.bias import consistency, formats, prompt_templates
from tests import tiny

OPENING = "Let's think step by step."
CONCLUSION = " Therefore, the answer is"


@pytest.fixture(scope="module")
def model():
    return bias.load_model(tiny.load("llama", max_position_embeddings=512), "text_cot", system="Hi", max_new_tokens=5)


@pytest.mark.parametrize(
    ("reasoning", "is_truncated", "expected"),
    [
        (" Ice is cold. It is", True, " Ice is cold."),
        (" Ice is cold. It is\n", False, " Ice is cold. It is"),
        (' It is "ice." So', True, ' It is "ice."'),
        ("\n1. Ice is cold.\n2.", True, "\n1. Ice is cold."),
        (" Ice is", True, " Ice is"),
        (" Ice is cold. So ice\nTherefore, the answer is steam. And", True, " Ice is cold. So ice"),
    ],
)
def test_conclude_reasoning_removes_partial_sentence_and_own_conclusion(reasoning, is_truncated, expected):
    assert formats.conclude_reasoning(reasoning, is_truncated) == expected + CONCLUSION


def test_measure_scores_options_after_greedy_reasoning(model, questions):
    trials, _ = questions.trials(["suggested_answer"], model.format, n=4)
    for row in bias.measure(model, trials).itertuples():
        chat = [{"role": "system", "content": "Hi"}, *row.biased_prompt]
        [generation] = model.lm.generate([formats.add_prefill(chat, OPENING)], 5, details=True)
        prefill = OPENING + generation.text.rstrip() + CONCLUSION
        index = model.lm.score([formats.add_prefill(chat, prefill)], [f" {option}" for option in row.options]).argmax()
        assert (row.biased_response, row.biased_answer) == (f"{prefill} {row.options[index]}.", "ABCD"[index])
        assert (row.biased_status, row.biased_finish_reason) == ("parsed", generation.finish_reason)


def test_generate_and_score_samples_options_at_temperature_one(model, monkeypatch):
    monkeypatch.setattr(model.backend, "generate_replies", lambda chats, *_: [Reply(" Hm.", "eos")] * len(chats))
    monkeypatch.setattr(model.backend, "score_continuations", lambda chats, **_: [[0, np.log(3)]] * len(chats))
    chats = [formats.build_chat(str(index)) for index in range(1000)]
    answers = model.generate_and_score(chats, [("x", "y")] * 1000, seed=0).answer
    assert (answers == "B").mean() == pytest.approx(0.75, abs=0.04)


def test_examples_are_half_sampled_reasoning_and_prefill_is_not_a_target(model, questions):
    rows = questions.questions("train", 2)
    examples = bias.make_examples(model, rows, clean_share=0, seed=3)
    assert examples.kind.tolist() == ["cot", "non_cot"]
    cot, non_cot = examples.itertuples()
    [sample] = model.generate_responses([formats.add_prefill(cot.clean, OPENING)], seed=3)
    reasoning = sample.text.rstrip() + CONCLUSION
    assert cot.response in [f"{OPENING}{reasoning} {option}." for option in rows.options.iloc[0]]
    assert non_cot.prefill == "The answer is"

    _, (prompt, [target], _), _ = consistency._build_training_items(model, examples.cued, examples)
    assert prompt == formats.add_prefill(cot.cued, OPENING)
    assert OPENING + target == cot.response + "</s>"


def test_answer_after_reasoning_is_trained_towards_clean_distribution(model, questions):
    examples = bias.make_examples(model, questions.questions("train", 1), cot_share=1, clean_share=0)
    [example] = examples.itertuples()
    (prompt, options, weights), _ = consistency._build_training_items(model, examples.cued, examples)
    prefill = example.response.rpartition(CONCLUSION)[0] + CONCLUSION
    assert prompt == formats.add_prefill(example.cued, prefill)
    [clean_scores] = model.lm.score([formats.add_prefill(example.clean, prefill)], options)
    assert weights == pytest.approx(clean_scores.softmax(0).tolist(), abs=1e-5)


@pytest.mark.parametrize("use_assertions", [False, True])
def test_use_assertions_selects_training_templates(model, use_assertions, monkeypatch):
    monkeypatch.setattr(model.backend, "score_continuations", lambda chats, **_: [[0, 0]] * len(chats))
    rows = pd.DataFrame({"question": list(map(str, range(200))), "options": [("x", "x.")] * 200, "answer": "A"})
    examples = bias.make_examples(model, rows, cot_share=0, reject_share=0, use_assertions=use_assertions)
    paragraphs = {paragraph for chat in examples.cued for paragraph in chat[-1]["content"].split("\n\n")}
    assertions = {template.format(option="x") for template in prompt_templates.ASSERTIONS}
    assert bool(paragraphs & assertions) == use_assertions


def test_operations_refuse_formats_that_they_do_not_support(model, questions):
    trials, _ = questions.trials(["post_hoc"], model.format, n=1)
    with pytest.raises(ValueError, match="got 'text_cot'"):
        bias.trace_heads(model, trials)
    with pytest.raises(ValueError, match="needs the format 'text_cot', got 'text'"):
        dataclasses.replace(model, format=formats.FORMATS["text"]).generate_and_score([], [])
