"""The codebook notebooks' `paper` presets, on tiny models of the paper's architectures.

Each test lists its overrides in its call to `run_cells`: the model, and counts of tokens, samples or steps.
"""

import numpy as np
import pytest
import torch

import kit
from kit.scorers import Estimate
from kit.studies import codebook
from tests import tiny
from tests.notebooks.in_process import run_cells
from tests.studies.codebook.checkpoints import write_checkpoint

SITE = "blocks.0.attn.hook_z"
ONE_LAYER_CONFIG = {"num_hidden_layers": 1, "attention_types": [[["global"], 1]], "max_position_embeddings": 2048}
CHECKPOINT_SETTINGS = {
    "codebook_at": ["attn_preproj"],
    "codebook_type": ["group"],
    "num_codebooks": [16],
    "k_codebook": [8],
}


@pytest.fixture
def _write_tinystories(tmp_path, monkeypatch):
    """Put bundled stories where the name `tinystories` finds them, in that file's format."""
    (tmp_path / "tinystories").mkdir()
    stories = kit.data.read_texts("stories")[:80]
    stories.to_json(tmp_path / "tinystories/stories.jsonl", orient="records", lines=True)
    monkeypatch.setenv("KIT_DATA", str(tmp_path))


def save_base_model(directory, **config_overrides):
    tiny.build("gpt_neo", **ONE_LAYER_CONFIG, **config_overrides).save_pretrained(directory)
    tiny.tokenizer().save_pretrained(directory)
    return str(directory)


@pytest.fixture
def checkpoint(tmp_path):
    """The parameters `model` and `codebook` for the published heads, codes and k, and a reference model."""
    sizes = {"hidden_size": 64, "num_attention_heads": 16}
    (directory := tmp_path / "checkpoint").mkdir()
    reference = write_checkpoint(directory, "gpt_neo", CHECKPOINT_SETTINGS, [0], 25_000, **ONE_LAYER_CONFIG, **sizes)
    return {"model": save_base_model(tmp_path / "base", **sizes), "codebook": str(directory)}, reference


def assert_finite_metrics(recorder):
    assert recorder.values
    assert all(isinstance(metric, Estimate) and np.isfinite(metric.value) for metric in recorder.values.values())


@pytest.mark.slow
@pytest.mark.usefixtures("_write_tinystories")
def test_training_preset_finetunes_codebooks_of_the_published_size(tmp_path):
    model = save_base_model(tmp_path / "base", hidden_size=8, num_attention_heads=1)
    recorder = run_cells("codebook/01_train", tmp_path, "paper", model=model, steps=1, dev_tokens=500, test_tokens=2000)
    assert_finite_metrics(recorder)
    assert recorder.namespace["counts"].texts.sum() == 80

    saved = codebook.load(tmp_path / "artifacts/finetuned.safetensors")
    assert {site: (item.n_codes, item.k) for site, item in saved.codebooks.items()} == {SITE: (25_000, 8)}
    totals = codebook.evaluate(saved, recorder.namespace["test"]).sum()
    assert recorder.values["loss_codebook"].value == pytest.approx(totals.loss / totals.tokens)


@pytest.mark.slow
@pytest.mark.usefixtures("_write_tinystories")
def test_browsing_preset_indexes_a_checkpoint_in_the_published_format(checkpoint, tmp_path):
    models, reference = checkpoint
    recorder = run_cells("codebook/02_browse", tmp_path, "paper", **models, fit_tokens=1000, test_tokens=1000)
    assert_finite_metrics(recorder)
    index = recorder.namespace["index"]
    assert index.counts[SITE].shape == (16, 25_000)
    assert (index.counts[SITE].sum(1) == 8 * len(index.corpus.ids)).all()  # the first tokens are quantised too
    ids = index.corpus[0][:8]
    tiny.assert_close(index.model.forward([ids])[0].detach(), tiny.plain_logits(reference, ids))


@pytest.mark.slow
@pytest.mark.usefixtures("_write_tinystories")
def test_steering_preset_applies_the_codes_of_the_tutorial(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(codebook.CodebookModel, "bridged", lambda model: model)  # its import outlasts the run
    models, _ = checkpoint
    counts = {"n_samples": 1, "max_new_tokens": 3, "n_passages": 1, "n_stories": 1}
    recorder = run_cells("codebook/03_steering", tmp_path, "paper", **models, judge=models["model"], **counts)
    assert_finite_metrics(recorder)
    codes = recorder.namespace["codes"]
    assert list(map(len, codes.values())) == [8, 12, 9, 8, 16, 15, 14]  # the paper's Table 3

    steered = recorder.namespace["codebook_model"].intervene(recorder.namespace["conditions"]["steered", "dragon"])
    active_ids = steered.codes(["Once upon a time"])[SITE][0, :, 13]  # [tokens, k]
    assert (active_ids.flip(1) == torch.tensor([code.code for code in codes["dragon"]])).all()


@pytest.mark.trial
def test_tokfsm_preset_fills_the_context_with_walks_on_the_full_graph(tmp_path):
    counts = {"plain_steps": 1, "steps": 1, "n_walks": 80, "n_pairs": 10, "batch_size": 16}
    recorder = run_cells("codebook/04_tokfsm", tmp_path, "paper", n_layers=1, width=16, **counts)
    assert_finite_metrics(recorder)
    namespace = recorder.namespace
    assert namespace["machine"].successors.shape == (100, 10)
    assert {len(ids) for ids in namespace["corpus"]["test"]} == {127}
    assert [(item.n_codes, item.k) for item in namespace["codebook_model"].codebooks.values()] == [(10_000, 1)] * 2
