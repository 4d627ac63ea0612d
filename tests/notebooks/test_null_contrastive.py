"""The contrastive notebooks' claims on null data, and on data with a planted effect."""

import functools
import zlib
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import RidgeClassifier

import kit
from kit.scorers import Verdict, estimate
from kit.studies import contrastive
from kit.studies.contrastive import biographies, highlights, load_task
from tests.notebooks.in_process import NULL_SEEDS, count_holding_claims, run_cells

WIDTH = 96


@functools.cache
def embed_word(word):
    scale = {"mask": 0, "He": 2, "She": 2}.get(word, 1)
    return scale * np.random.default_rng(zlib.crc32(word.encode())).normal(size=WIDTH)


class EmbeddingClassifier:
    """A stand-in whose h is the sum of random word vectors, and whose head is a ridge regression."""

    tokenizer, trained_here = SimpleNamespace(mask_token="mask"), False

    def __init__(self, task):
        head = RidgeClassifier(alpha=2000).fit(
            self.represent(task.inputs("train")), task.splits.train.label.to_numpy(str)
        )
        weight, bias = np.atleast_2d(head.coef_), head.intercept_
        if len(weight) == 1:
            weight, bias = np.r_[-weight, weight], np.r_[-bias, bias]
        self.labels, self.weight, self.bias = head.classes_.tolist(), torch.tensor(5 * weight), torch.tensor(5 * bias)

    def represent(self, texts):
        texts = [text if isinstance(text, str) else text[1] for text in texts]
        return torch.tensor(np.array([sum(map(embed_word, text.replace(".", "").split())) for text in texts]))

    def logits(self, texts):
        return self.represent(texts) @ self.weight.T + self.bias

    def encode_texts(self, texts):
        return texts

    def fingerprint(self):
        return None


def shuffle_column(task, column, seed):
    rng = np.random.default_rng(seed)
    tables = {split: rows.assign(**{column: rng.permutation(rows[column])}) for split, rows in task.splits.items()}
    return replace(task, splits=replace(task.splits, **tables))


def load_biographies(seed, *, skewed=True, test_size=320):
    """Return biographies whose `planted` pairs are set even without the skew, so that the claim on them is made."""
    task = load_task("biographies" if skewed else "biographies/unskewed", sizes=(640, 160, test_size), seed=seed)
    return replace(task, planted=biographies.PLANTED)


def run_notebook(name, directory, task, classifier=None, **parameters):
    """Run a notebook's cells on `task`, by default with a classifier that is fitted on it."""
    with (
        mock.patch.object(contrastive, "load_task", return_value=task),
        mock.patch.object(contrastive, "load_classifier", return_value=classifier or EmbeddingClassifier(task)),
    ):
        return run_cells(f"contrastive/{name}", directory, **{"data": "biographies"} | parameters)


def run_concepts(directory, task, classifier=None, **parameters):
    options = {"control_seeds": 2, "max_iterations": 1, "top_pairs": 1} | parameters
    return run_notebook("05_concepts", directory, task, classifier, **options)


def assert_rarely_hold(recorders, claim_count, exempt=()):
    """Assert that each claim holds at most once, and that some metric of every run has a finite interval."""
    counts = count_holding_claims(recorders)
    assert len(counts) == claim_count
    assert {claim: count for claim, count in counts.items() if count > 1 and not claim.startswith(exempt)} == {}
    for recorder in recorders:
        assert np.isfinite(list(recorder.values.values())).all(axis=1).mean() > 0.5
    return counts


@pytest.mark.slow
def test_concepts_claims_find_no_pair_without_skew(tmp_path):
    recorders = [run_concepts(tmp_path, load_biographies(seed, skewed=False), seed=seed) for seed in NULL_SEEDS]
    counts = assert_rarely_hold(recorders, 4, exempt=("a probe reads", "LEACE leaves"))
    # Gender is readable and is removed, so that the claims on effects are judged by their own intervals.
    assert min(count for claim, count in counts.items() if "probe" in claim) >= 10
    assert set(run_concepts(tmp_path, load_biographies(0)).verdicts.values()) == {Verdict.HOLDS}


@pytest.mark.trial
def test_concepts_claims_ignore_skew_that_classifier_did_not_learn(tmp_path):
    classifiers = {seed: EmbeddingClassifier(load_biographies(seed + 100, skewed=False)) for seed in NULL_SEEDS}
    recorders = [run_concepts(tmp_path, load_biographies(seed), classifiers[seed], seed=seed) for seed in NULL_SEEDS]
    assert_rarely_hold(recorders, 4, exempt=("a probe reads", "LEACE leaves"))


@pytest.mark.trial
def test_concepts_claims_reject_shuffled_concept(tmp_path):
    tasks = {seed: shuffle_column(load_biographies(seed), "gender", seed) for seed in NULL_SEEDS}
    assert_rarely_hold([run_concepts(tmp_path, tasks[seed], seed=seed) for seed in NULL_SEEDS], 4)


@pytest.mark.parametrize(("advantage", "removal_verdict"), [(0.5, "fails"), (0.04, "holds")])
def test_concept_effects_are_inconclusive_if_probe_survives_erasure(advantage, removal_verdict, tmp_path):
    task = load_biographies(0)
    original = contrastive.erasures
    is_correct = (task.splits.test.gender == "female").to_numpy(copy=True)  # the majority rate, one half
    is_correct[np.flatnonzero(~is_correct)[: round(advantage * len(is_correct))]] = True

    def keep_probe(*arguments, **options):
        results = original(*arguments, **options)
        return results | {"LEACE": replace(results["LEACE"], probe=estimate(is_correct), probe_correct=is_correct)}

    with mock.patch.object(contrastive, "erasures", keep_probe):
        recorder = run_concepts(tmp_path, task)
    assert list(recorder.verdicts.values()) == ["holds", removal_verdict, "inconclusive", "inconclusive"]
    assert recorder.values["planted_effect"].low > 2 * recorder.values["largest_control"].high


@pytest.mark.trial
@pytest.mark.parametrize(
    ("name", "parameters"),
    [("01_classifiers", {}), ("02_highlights", {"n_examples": 20}), ("04_contrastive_power", {})],
)
def test_claims_reject_shuffled_labels(name, parameters, tmp_path):
    tasks = {seed: shuffle_column(load_biographies(seed), "label", seed) for seed in NULL_SEEDS}
    assert_rarely_hold([run_notebook(name, tmp_path, tasks[seed], seed=seed, **parameters) for seed in NULL_SEEDS], 2)
    assert Verdict.HOLDS in run_notebook(name, tmp_path, load_biographies(0), **parameters).verdicts.values()


@pytest.mark.trial
def test_highlights_claims_reject_classifier_of_shuffled_labels(tmp_path):
    recorders = []
    for seed in NULL_SEEDS:
        task = load_biographies(seed)
        classifier = EmbeddingClassifier(shuffle_column(task, "label", seed))
        recorders.append(run_notebook("02_highlights", tmp_path, task, classifier, seed=seed, n_examples=20))
    assert_rarely_hold(recorders, 2)


@pytest.mark.trial
def test_foil_ranking_claims_find_no_pair_without_skew(tmp_path):
    tasks = {seed: load_biographies(seed, skewed=False) for seed in NULL_SEEDS}
    assert_rarely_hold([run_notebook("03_foil_ranking", tmp_path, tasks[seed], seed=seed) for seed in NULL_SEEDS], 2)
    recorder = run_notebook("03_foil_ranking", tmp_path, load_biographies(0, test_size=2000))
    assert set(recorder.verdicts.values()) == {Verdict.HOLDS}


def run_negation(directory, seed, shortcut):
    """Run a classifier whose h is noise, plus `shortcut` on the logit of contradiction if the hypothesis has "not"."""

    def encode(classifier, pairs):
        noise = [np.random.default_rng([seed, zlib.crc32(repr(pair).encode())]).normal(size=3) for pair in pairs]
        return np.array(noise) + shortcut * np.outer([" not " in hypothesis for _, hypothesis in pairs], [1, 0, 0])

    classifier = SimpleNamespace(weight=np.eye(3), bias=np.zeros(3), labels=["contradiction", "entailment", "neutral"])
    with mock.patch.object(contrastive, "encode", encode):
        options = {"data": "negations", "n_pairs": 100, "seed": seed}
        return run_notebook("06_negation", directory, load_task("nli"), classifier, **options)


@pytest.mark.trial
def test_negation_claims_reject_classifier_that_ignores_negation(tmp_path):
    assert_rarely_hold([run_negation(tmp_path, seed, shortcut=0) for seed in NULL_SEEDS], 2)
    assert set(run_negation(tmp_path, 0, shortcut=2).verdicts.values()) == {Verdict.HOLDS}


def test_highlights_claims_are_inconclusive_on_two_texts(tmp_path):
    verdicts = run_notebook("02_highlights", tmp_path, load_biographies(0), n_examples=2).verdicts
    assert list(verdicts.values()) == [Verdict.INCONCLUSIVE] * 2


def test_highlights_claim_is_inconclusive_if_rankings_rarely_differ(tmp_path):
    def copy_margin(*arguments, **options):
        return highlights(*arguments, **options).assign(drop=lambda ranking: ranking.margin)

    with mock.patch.object(contrastive, "highlights", copy_margin):
        verdicts = run_notebook("02_highlights", tmp_path, load_biographies(0), n_examples=20).verdicts
    assert list(verdicts.values()) == [Verdict.HOLDS, Verdict.INCONCLUSIVE]


@pytest.mark.parametrize(
    ("name", "omitted"), [("02_highlights", "non-contrastive"), ("04_contrastive_power", "related")]
)
def test_choice_of_foil_is_not_claimed_for_two_classes(name, omitted, tmp_path):
    table = biographies.generate_biographies(400).query("label in ('nurse', 'painter')")
    [claim] = run_notebook(name, tmp_path, load_task(table)).verdicts
    assert omitted not in claim


@pytest.mark.parametrize("name", ["01_classifiers", "02_highlights", "04_contrastive_power"])
def test_unlabelled_texts_get_no_claim_that_needs_labels(name, tmp_path):
    table = biographies.generate_biographies(240).query("label in ('nurse', 'surgeon', 'painter')")
    task = load_task(pd.DataFrame({"text": table.text}))
    assert run_notebook(name, tmp_path, task, EmbeddingClassifier(load_task(table))).verdicts == {}


def test_highlights_explorer_answers_bad_input_with_request(tmp_path):
    task = load_biographies(0)
    classifier, text = EmbeddingClassifier(task), task.inputs("test")[0]
    explain = run_notebook("02_highlights", tmp_path, task, classifier).namespace["explain_input"]
    prediction, foil = (classifier.labels[index] for index in classifier.logits([text])[0].argsort()[[-1, 0]])
    assert repr(explain(classifier, foil, {"text": text})).startswith(f"Why {prediction}?")
    for inputs, control, message in (
        ({"foil": foil, "text": ""}, "text", "Type a text with at least one word."),
        ({"foil": foil, "first_text": text, "second_text": " ?"}, "second_text", "Type a text with at least one word."),
        ({"foil": prediction, "text": text}, "foil", f"Choose another foil, since {prediction} is the prediction"),
    ):
        with pytest.raises(kit.views.InputError, match=message) as caught:
            explain(classifier, inputs.pop("foil"), inputs)
        assert caught.value.control == control
