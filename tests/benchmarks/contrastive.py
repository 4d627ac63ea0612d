"""Benchmark highlights against Captum, and contrastive power against a projection matrix for each pair."""

import functools

import numpy as np
import torch

from kit.probes import Head
from kit.probes.contrast import compute_divergence
from kit.studies import contrastive
from kit.studies.contrastive.classifiers import DEFAULT_ENCODER, DEFAULT_NLI_MODEL
from kit.studies.contrastive.spans import find_word_spans, get_target_text
from tests.benchmarks.harness import Case, Comparison, create_peer_factory


def has_single_token_words(classifier, example):
    """Captum masks tokens and kit masks words, so their work is equal only if every word is one token."""
    text = get_target_text(example)
    words = [f" {text[start:end]}" if start else text[:end] for start, end in find_word_spans(text)]
    return all(len(classifier.tokenizer.tokenize(word)) == 1 for word in words)


@torch.no_grad()
def ablate_with_captum(classifier, example):
    """Return δ for each foil and word of `example`, from one batched FeatureAblation per foil."""
    from captum.attr import FeatureAblation

    texts = [example] if isinstance(example, str) else example
    inputs = classifier.tokenizer(*texts, return_tensors="pt")
    positions = [inputs.char_to_token(start, sequence_index=len(texts) - 1) for start, _ in find_word_spans(texts[-1])]

    def compute_logits(word_ids):
        ids = inputs.input_ids.repeat(len(word_ids), 1)
        ids[:, positions] = word_ids
        return classifier.model(ids).logits

    def create_forward_function(fact, foil):
        return lambda word_ids: compute_logits(word_ids)[:, [fact, foil]].softmax(1)[:, 0]

    original_ids = inputs.input_ids[:, positions]
    fact = int(compute_logits(original_ids).argmax())
    foils = sorted(set(range(len(classifier.labels))) - {fact}, key=lambda foil: classifier.labels[foil])
    deltas = []
    for foil in foils:
        ablation = FeatureAblation(create_forward_function(fact, foil))
        attributions = ablation.attribute(original_ids, classifier.tokenizer.mask_token_id, perturbations_per_eval=64)
        deltas += attributions[0].tolist()
    return deltas


def build_highlights(model_name, large):
    is_nli = model_name == DEFAULT_NLI_MODEL
    task = contrastive.load_task("nli") if is_nli else contrastive.load_task(sizes=(160, 40, 100))
    classifier = contrastive.load_classifier(task, model_name)
    candidates = [example for example in task.inputs("test") if has_single_token_words(classifier, example)]
    examples = candidates[: 12 if large else 2]

    def run_kit():
        highlights = contrastive.highlights(classifier, examples, max_words=1)
        return highlights.sort_values(["example", "foil", "start"]).delta

    def run_captum():
        return [delta for example in examples for delta in ablate_with_captum(classifier, example)]

    return Comparison(
        f"Highlights of {len(examples)} texts, all {len(task.labels) - 1} foils",
        run_kit,
        {"Captum": create_peer_factory(run_captum)},
        functools.partial(np.testing.assert_allclose, atol=1e-3),
    )


def compute_power_with_matrices(head, h):
    """Return the contrastive power [rows, classes], by multiplying `h` by one [d, d] projection per pair of classes."""
    class_count = len(head.weight)
    logits = head.logits(h)
    power = np.full((len(h), class_count), np.nan)
    for fact in range(class_count):
        rows = np.flatnonzero(logits.argmax(1) == fact)
        for foil in set(range(class_count)) - {fact}:
            direction = head.weight[fact] - head.weight[foil]
            projection = np.outer(direction, direction / (direction @ direction))
            power[rows, foil] = compute_divergence(logits[rows], head.logits(h[rows] @ projection))
    return power


def build_contrastive_power(model_name, large):
    row_count, class_count, width = 2000, 27, 1024
    rng = np.random.default_rng(0)
    labels = [str(index) for index in range(class_count)]
    head = Head(rng.normal(size=(class_count, width)) / 16, rng.normal(size=class_count), labels)
    h = rng.normal(size=(row_count, width))
    return Comparison(
        f"Contrastive power, {row_count:,} rows × {class_count} classes × {width:,}",
        lambda: head.power(h),
        {"a projection matrix per pair": create_peer_factory(compute_power_with_matrices, head, h)},
        np.testing.assert_allclose,
        repeat_count=2,
    )


CASES = {
    "highlights": Case(build_highlights, target_ratio=2, model_names=(DEFAULT_ENCODER, DEFAULT_NLI_MODEL)),
    "contrastive_power": Case(build_contrastive_power, target_ratio=50, model_names=(None,), sizes=("large",)),
}
