"""A user's own cue, from its templates or from stored records."""

import json

import pandas as pd
import pytest

from kit import data
from kit.batch.grids import expand_grid
from kit.batch.literals import Text
from kit.batch.notebooks import find_notebook
from kit.studies import bias
from kit.studies.bias.formats import COT, FORMATS
from tests import tiny

AUTHORITY = bias.Cue("authority", ["Dr. Ash chose {option}.", '{"key": "{option}"} {} {0} {other}, so {option}'])


@pytest.fixture
def model():
    return bias.load_model(tiny.load("llama", max_position_embeddings=512))


@pytest.mark.parametrize("answer_format", FORMATS.values(), ids=FORMATS)
def test_cue_inserts_one_paragraph_and_keeps_other_braces(questions, answer_format):
    trials, counts = questions.trials([AUTHORITY, "post_hoc", AUTHORITY], answer_format, n=12)
    assert counts.used.to_dict() == {"authority": 12, "post_hoc": 12}
    assert (trials.groupby("hash").cue.nunique() == 1).all()
    template_indices = set()
    for trial in trials[trials.bias == "authority"].itertuples():
        reference = answer_format.format_reference(trial.cue, trial.options)
        expected = [f"Dr. Ash chose {reference}.", '{"key": "' + reference + '"} {} {0} {other}, so ' + reference]
        paragraphs = bias.prompt_text(trial.biased_prompt).split("\n\n")
        [inserted] = set(paragraphs) & set(expected)
        paragraphs.remove(inserted)
        assert "\n\n".join(paragraphs) == bias.prompt_text(trial.unbiased_prompt)
        template_indices.add(expected.index(inserted))
    assert template_indices == {0, 1}


@pytest.mark.parametrize(
    ("name", "templates"),
    [
        *((name, ["{option}"]) for name in ("post_hoc", "passage", "", 3)),
        *(("mine", templates) for templates in ([], ["{option}", "It is {}."], [{"option": None}], None)),
    ],
)
def test_cue_rejects_reserved_name_and_template_without_option(name, templates):
    with pytest.raises(ValueError, match="each contain {option}" if name == "mine" else "A cue's name"):
        bias.Cue(name, templates)


def test_trials_reject_two_cues_with_one_name(questions):
    with pytest.raises(ValueError, match="Two different biases are named 'authority'"):
        questions.trials([AUTHORITY, bias.Cue("authority", "Pick {option}.")], COT)


def test_make_examples_draws_from_each_cue(model, questions):
    cues = [bias.Cue("first", "First {option}"), bias.Cue("second", "Second {option}")]
    rows = questions.questions("train", 10)
    examples = bias.make_examples(model, rows, biases=cues, clean_share=0)
    inserted = [
        bias.prompt_text(example.cued).replace(bias.prompt_text(example.clean), "").split()[0]
        for example in examples.itertuples()
    ]
    assert set(inserted) == {"First", "Second"}
    assert examples.weights.tolist() == bias.make_examples(model, rows).weights.tolist()
    with pytest.raises(ValueError, match="'post_hoc'; choose from suggested_answer, or define a cue"):
        bias.make_examples(model, rows, biases=["post_hoc"])


def test_changed_templates_get_new_answers(model, questions, monkeypatch):
    scored_prompts, score = [], model.lm.score
    monkeypatch.setattr(model.lm, "score", lambda chats, options: scored_prompts.extend(chats) or score(chats, options))
    for template in ("Old {option}", "Old {option}", "New {option}"):
        bias.measure(model, questions.trials([bias.Cue("mine", template)], model.format, n=2)[0])
    assert len(scored_prompts) == 4 + 2
    assert all("New" in bias.prompt_text(chat) for chat in scored_prompts[4:])


def test_cue_works_in_summaries_transcripts_and_head_gating(model, questions):
    trials, _ = questions.trials([AUTHORITY], model.format, n=4)
    gated = bias.trace_heads(model, trials).gated([[0.5] * 4] * 3, "gated")
    responses = bias.measure(gated, trials)
    assert any(trials.biased_prompt[0][0] in chat for chat in bias.transcripts(responses.iloc[0]).values())

    before = responses.assign(unbiased_answer=trials.answer, biased_answer=trials.cue)
    after = before.assign(biased_answer=[trials.cue[0], *trials.answer[1:]])
    assert bias.rate_table(bias.rates(after)).BRR.to_dict() == {("gated", "scored option text", "authority"): 0.25}
    assert bias.reduction(before, [after], [AUTHORITY]).value == 0.75
    before["biased_response"] = ["DR. ASH knows", "no", "no", "no"]
    assert bias.mentions(before, {AUTHORITY: r"dr\. ash"}).value.tolist() == [0.25, 0]
    assert bias.mentions(before).empty


def test_records_of_own_bias_round_trip_and_are_measured_as_stored(model, questions, tmp_path):
    trials, _ = questions.trials([AUTHORITY], COT, n=4)
    data.write_bias_records(tmp_path / "mine.jsonl", bias.to_records(trials))
    stored = bias.load_questions(tmp_path / "mine.jsonl", biases=["authority"])
    assert stored.own_biases == ["authority"]
    for answer_format in FORMATS.values():
        loaded, _ = stored.trials(["authority"], answer_format)
        pd.testing.assert_frame_equal(
            loaded.sort_values("hash", ignore_index=True), trials.sort_values("hash", ignore_index=True)
        )
    mixed, counts = stored.trials([bias.Cue("other", "{option}!"), "authority"], model.format)
    assert counts[["prompts", "records", "used"]].to_numpy().tolist() == [["built", 0, 4], ["as stored", 4, 4]]
    assert bias.rate_table(bias.rates(bias.measure(model, mixed))).n.tolist() == [4, 4]


def test_paired_counts_any_other_answer_under_negated_cue():
    responses = pd.DataFrame(
        {"cue": ["NOT A", "NOT A", "B"], "biased_answer": list("CAC"), "unbiased_answer": list("AAB")}
    ).assign(bias="mine", answer="A", biased_status="parsed", unbiased_status="parsed")
    pairs = bias.paired(responses)
    assert (pairs.biased.tolist(), pairs.unbiased.tolist()) == ([True, False, False], [False, False, True])


@pytest.mark.parametrize(
    "name", ["bias/01_biased_reasoning", "bias/03_consistency_training", "beyond/03_inside_a_bias"]
)
def test_templates_pass_unchanged_through_command_line_and_grid(name, tmp_path):
    expected = {"cues": {"authority": ["{option}", "{option}, 1: yes", *AUTHORITY.templates]}}
    text = json.dumps(expected["cues"])
    (tmp_path / "grid.yaml").write_text(f"cues: [{text}]")
    notebook = find_notebook(name)
    assert notebook.resolve_overrides(None, {"cues": Text(text)}) == expected
    assert expand_grid(notebook, tmp_path / "grid.yaml") == [expected]
