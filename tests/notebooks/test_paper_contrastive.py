"""The contrastive notebooks' `paper` presets, on a tiny RoBERTa and on small files in the formats of the papers' data.

The only override is `model`.
"""

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForMaskedLM

import kit
from kit import store
from kit.studies import contrastive
from kit.studies.contrastive import biographies
from tests import tiny
from tests.notebooks.in_process import run_cells

pytestmark = pytest.mark.slow

NLI_LABELS = ["CONTRADICTION", "NEUTRAL", "ENTAILMENT"]  # as in roberta-large-mnli
PROFESSIONS = store.read_json(store.get_bundled_directory("data") / "downloads.json")["bios"]["classes"]["profession"]


def build_tables():
    """Return the rows of each file. In `bios`, the profession that the paper omits is null."""
    row_count = 6 * len(PROFESSIONS)
    bios = biographies.generate_biographies(row_count)[["text", "gender"]].assign(profession=6 * PROFESSIONS)
    splits = contrastive.load_task("nli", sizes=(60, 60, 1)).splits
    tables = {"bios/bios": bios}
    for name, rows in {"train": splits.train, "dev_matched": splits.dev}.items():
        pairs = rows.rename(columns={"text": "premise", "pair": "hypothesis"})
        tables[f"mnli/{name}"] = pairs[["premise", "hypothesis", "label"]].assign(genre="fiction")
    for label, rows in contrastive.load_negations().groupby("label"):
        for suffix, hypotheses in {"": rows.hypothesis, "_with_negation": rows.negated}.items():
            columns = {"Sentence1": rows.premise, "Sentence2": hypotheses, "gold_label": label, "prediction": label}
            tables[f"negation/{label}{suffix}"] = pd.DataFrame(columns).head(8)
    return tables


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for name, table in build_tables().items():
        store.write_text(directory / f"{name}.jsonl", table.to_json(orient="records", lines=True))
    return directory


@pytest.fixture(autouse=True)
def _use_data_directory(data_directory, monkeypatch):
    monkeypatch.setenv("KIT_DATA", str(data_directory))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """The directory of a masked language model, which like roberta-large has no classification head."""
    directory = tmp_path_factory.mktemp("roberta")
    config = tiny.classifier("roberta", labels=("LABEL_0", "LABEL_1"), num_hidden_layers=1).model.config
    AutoModelForMaskedLM.from_config(config).save_pretrained(directory)
    tiny.encoder_tokenizer().save_pretrained(directory)
    return str(directory)


def assert_finetuned(classifier, encoder):
    pretrained = AutoModelForMaskedLM.from_pretrained(encoder)
    assert not torch.equal(classifier.model.get_input_embeddings().weight, pretrained.get_input_embeddings().weight)


def test_classifiers_preset_saves_a_finetuned_model_for_each_task(encoder, tmp_path):
    recorder = run_cells("contrastive/01_classifiers", tmp_path, preset="paper", model=encoder)
    for name, label_count in {"bios": 27, "mnli": 3}.items():
        classifier = kit.load(tmp_path / "artifacts" / name)
        assert len(classifier.labels) == label_count
        assert_finetuned(classifier, encoder)
        accuracy, _ = contrastive.evaluate(classifier, recorder.namespace["tasks"][name])
        assert recorder.values[f"accuracy_{name}"].value == accuracy.value


def test_highlights_preset_ranks_words_for_every_foil(encoder, tmp_path):
    namespace = run_cells("contrastive/02_highlights", tmp_path, preset="paper", model=encoder).namespace
    for name, foil_count in {"bios": 26, "mnli": 2}.items():
        assert set(namespace["rankings"][name].groupby("example").foil.nunique()) == {foil_count}
        assert_finetuned(namespace["classifiers"][name], encoder)


@pytest.mark.parametrize(("name", "measure"), [("03_foil_ranking", "delta"), ("04_contrastive_power", "divergence")])
def test_ranking_preset_covers_every_fact_and_foil(name, measure, encoder, tmp_path):
    namespace = run_cells(f"contrastive/{name}", tmp_path, preset="paper", model=encoder).namespace
    ranking = namespace["ranking"]
    assert len(ranking) == 27 * 26
    assert ranking.n.sum() == 26 * len(namespace["task"].splits.test)
    assert np.isfinite(ranking[measure][ranking.n > 0]).all()
    assert_finetuned(namespace["classifier"], encoder)


def test_concepts_preset_erases_the_three_concepts(encoder, tmp_path):
    recorder = run_cells("contrastive/05_concepts", tmp_path, preset="paper", model=encoder)
    for name, concept in [("bios", "gender"), ("mnli", "overlap"), ("mnli", "hypothesis_only")]:
        eraser = kit.probes.LEACE.load(tmp_path / "artifacts" / name / f"leace_{concept}.safetensors")
        erased = eraser.transform(recorder.namespace["h"][name]["train"])
        means = pd.DataFrame(erased).groupby(recorder.namespace["labels"][name, concept]["train"]).mean()
        np.testing.assert_allclose(means.iloc[0], means.iloc[1], atol=1e-6)
        assert np.isfinite(recorder.values[f"probe_after_{concept}_{name}"].value)


def test_negation_preset_reads_the_authors_files(tmp_path):
    contrastive.save_classifier(tiny.classifier("roberta", labels=NLI_LABELS), tmp_path / "model")
    recorder = run_cells("contrastive/06_negation", tmp_path, preset="paper", model=str(tmp_path / "model"))
    assert recorder.namespace["pairs"].groupby("label").size().to_dict() == {"entailment": 8, "neutral": 8}
    assert np.isfinite([recorder.values[f"shift_{label}"].value for label in ("entailment", "neutral")]).all()
