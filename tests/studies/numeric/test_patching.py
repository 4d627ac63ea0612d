import itertools
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch

from kit.hooks import Add, Generation
from kit.probes import PLS
from kit.studies import numeric
from kit.studies.numeric import Direction, Locus
from tests import tiny


def test_strengths_include_zero_for_odd_and_even_steps():
    assert numeric.strengths(5).tolist() == [-1, -0.5, 0, 0.5, 1]
    assert numeric.strengths(4).tolist() == [-1, 0, 0.5, 1]


def test_directions_span_train_scores_and_random_control_preserves_norm():
    x = np.random.default_rng(0).lognormal(size=(50, 8))
    probe = PLS(2).fit(x, x[:, 0])
    direction = numeric.directions(probe, x)[1]
    train_scores = probe.transform(x)[:, 1]
    edited_scores = probe.transform([probe.mean_ + direction.at(-1), probe.mean_ + direction.at(0.5)])
    np.testing.assert_allclose(edited_scores, [[0, train_scores.min()], [0, train_scores.max() / 2]], atol=1e-9)
    np.testing.assert_allclose(np.linalg.norm(direction.random(3).at(-1), axis=1), np.linalg.norm(direction.at(-1)))


def test_patch_equals_editing_each_prompt_separately(lm):
    prop = numeric.load_property("places/latitude")
    names = ["of", "Rome Anna"]  # "of" also occurs in the prompt template
    direction = Direction(np.random.default_rng(0).normal(size=32), -2, 4)
    directions = {"a": direction, "b": direction.random(2)}
    coefficients = {-1: -2, 0: 0, 1: 4}  # by strength
    answers = numeric.patch(lm, prop, names, directions, [-1, 0, 1], Locus(1, (2, 0)), max_new_tokens=3)
    assert len(answers) == 12
    for row in answers.itertuples():
        last = len(lm.tokenizer.encode(f" What is the latitude of {row.name}")) - 1
        vector = np.broadcast_to(directions[row.direction].vector, (2, 32))[row.entity] * coefficients[row.strength]
        edit = Add(["blocks.0.hook_resid_pre", "blocks.0.hook_resid_post"], vector, at=range(last - 2, last + 2))
        assert row.text == numeric.ask(lm, prop, [row.name], max_new_tokens=3, edits=[edit]).text[0]
    assert answers.text.nunique() > 2


def test_ask_parses_in_property_unit_and_rejects_truncated_number(lm, monkeypatch):
    replies = [(" 33.9° S", "eos"), (" 33", "length"), (" north", "eos")]
    generations = [Generation(text, [], finish_reason, None) for text, finish_reason in replies]
    monkeypatch.setattr(lm, "generate", lambda *args, **kwargs: generations)
    answers = numeric.ask(lm, numeric.load_property("places/latitude"), "abc")
    np.testing.assert_array_equal(answers.answer, [-33.9, np.nan, np.nan])


@pytest.mark.parametrize(
    ("limits", "unparsed_above", "expected_factors"),
    [
        ((-500, 500), np.inf, (1, 1)),
        ((-260, 130), np.inf, (0.5, 0.25)),
        ((-500, 500), 200, (1, 2**-1.5)),
        ((-1, 500), np.inf, (2**-3.5, 1)),
    ],
)
def test_calibrate_direction_finds_largest_factor_within_limits(limits, unparsed_above, expected_factors):
    def generate(prompts, max_new_tokens, edits, **options):
        """Answer 1000 plus the edit, summed over its layers. The answer for "Unknown" never parses."""
        changes = len(edits[0].sites) * edits[0].value[:, 0] if edits else np.zeros(len(prompts))
        texts = [
            " no" if change > unparsed_above or "Unknown" in prompt else f" {1000 + change:.0f}."
            for prompt, change in zip(prompts, changes, strict=True)
        ]
        return [Generation(text, [], "eos", None) for text in texts]

    model = Mock(generate=generate, d_model=1, n_layers=10)
    prop, direction = numeric.load_property("people", sizes=(10, 3, 3)), Direction(np.ones(1), -100, 100)
    calibrated = numeric.calibrate_direction(model, prop, ["Bach", "Unknown"], direction, Locus(5), limits)
    assert (calibrated.low / -100, calibrated.high / 100) == pytest.approx(expected_factors)
    with pytest.raises(ValueError, match=r"got limits=\[1, 2\]"):
        numeric.calibrate_direction(model, prop, ["Bach"], direction, Locus(5), (1, 2))


def test_candidate_answers_equal_plain_probabilities_of_complete_values(lm):
    prop = numeric.load_property("people")
    texts = {-44: " 44 BC", 19: " 19", 190: " 190", 1900: " 1900"}  # of different lengths, and prefixes of one another
    direction = Direction(np.random.default_rng(0).normal(size=32), -2, 4)
    names = ["Bach", "Ada Lovelace"]
    locus = Locus(1, (0, 0), (0, 0))
    answers = numeric.patch(lm, prop, names, {"a": direction}, [-1, 0, 1], locus, candidates=[1900, 19, -44, 190, 19])

    def compute_probability(name, strength, option):
        [prompt], _ = prop.fill([name], suffix=True)
        start, token_ids = len(lm.tokenizer.encode(prompt)), lm.tokenizer.encode(prompt + option)
        position = len(lm.tokenizer.encode(f" In what year was {name}")) - 1
        change = (tiny.blocks(lm.model)[0], lambda x: x[position].add_(torch.tensor(direction.at(strength))))
        logprobs = tiny.plain_logits(lm.model, token_ids, [change]).double().log_softmax(-1)
        return logprobs[range(start - 1, len(token_ids) - 1), token_ids[start:]].sum().exp().item()

    for row in answers.itertuples():
        weights = [
            sum(compute_probability(row.name, row.strength, text + ending) for ending in (".\n", "\n"))
            for text in texts.values()
        ]
        assert row.answer == pytest.approx(np.average(list(texts), weights=weights), rel=1e-4)
        assert row.text == list(texts.values())[np.argmax(weights)]
    assert answers.answer.nunique() == 6


@pytest.mark.parametrize(
    ("options", "expected_texts"),
    [
        ({}, [" 1", " 1.5", " 1,000,000"]),
        ({"suffix": " About $", "unit": "USD"}, ["1", "1.5", "1,000,000"]),
        ({"suffix": " Answer: ", "unit": "km"}, ["1 km", "1.5 km", "1,000,000 km"]),
    ],
)
def test_no_scored_option_is_prefix_of_another(options, expected_texts):
    model = Mock(score=Mock(return_value=torch.zeros(1, 6)))
    numeric.ask(model, numeric.load_property("places/population", **options), ["Rome"], candidates=[1, 1.5, 1e6])
    [scored] = model.score.call_args.args[1]
    assert [option.removesuffix(".\n") for option in scored[::2]] == expected_texts
    assert not any(first.startswith(second) for first, second in itertools.permutations(scored, 2))


def test_candidate_separator_depends_on_each_filled_prompt():
    model = Mock(score=Mock(return_value=torch.zeros(2, 4)))
    prop = numeric.load_property("people", verbalizer="mention", suffix="")
    answers = numeric.ask(model, prop, ["Born in", "Born in "], candidates=[1800, 1900])
    assert answers.text.tolist() == [" 1800", "1800"]


def test_list_candidates_resolves_narrow_range_and_rejects_single_value():
    table = pd.DataFrame({"name": [f"n{index}" for index in range(200)], "founded": 2001 + np.arange(200) % 4})
    prop = numeric.load_property(table)
    assert numeric.list_candidates(prop, 12) == [2001, 2002, 2003, 2004]
    for candidates in (0, 1, [5, 5.0], [1, np.nan]):
        with pytest.raises(ValueError, match="two or more distinct, finite values"):
            numeric.list_candidates(prop, candidates)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"poolings": ["last", "suffix"], "token_index": 50}, "pooling='suffix'.*'Bach'.*Lower token_index"),
        ({"poolings": "first_last", "locus": Locus(1)}, "twice the model's width"),
        ({"locus": Locus(1, tokens="middle")}, "Unknown tokens='middle'"),
        ({"max_new_tokens": 60}, "The prompt for 'xxx.*context length of 128"),
    ],
)
def test_check_prompts_rejects_any_row_without_running_model(options, message, monkeypatch):
    lm = tiny.load("gpt2")
    monkeypatch.setattr(lm.model, "forward", None)
    prop = numeric.load_property("people", sizes=(10, 3, 3))
    numeric.check_prompts(lm, prop, poolings="suffix", token_index=1, locus=Locus(1), max_new_tokens=16)
    with pytest.raises(ValueError, match=message):
        numeric.check_prompts(lm, prop, ["Bach", "x" * 60], **options)


def test_sensitivities_match_finite_differences(lm):
    prop = numeric.load_property("people")
    locus = Locus(1, (0, 0))
    [gradient] = numeric.sensitivities(lm, prop, ["Bach"], locus, n_values=2)
    [prompt], [name_range] = prop.fill(["Bach"], suffix=True)
    options = [f" {round(quantile, -1):.0f}" for quantile in prop.train.value.quantile([0.25, 0.75])]

    def compute_log_odds(vector):
        edit = Add(locus.sites(lm), vector, at=locus.span(name_range))
        return lm.score([prompt], options, edits=[edit])[0].diff().item()

    def compute_central_difference(vector):
        return compute_log_odds(0.02 * vector) - compute_log_odds(-0.02 * vector)

    random_vector = np.random.default_rng(0).normal(size=32)
    random_vector /= np.linalg.norm(random_vector)
    assert compute_central_difference(gradient) > 0
    ratio = compute_central_difference(random_vector) / compute_central_difference(gradient)
    assert ratio == pytest.approx(random_vector @ gradient, abs=0.02)
