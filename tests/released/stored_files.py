"""Write one file of each stored format, and read each back, using only released names.

The released kit ran this module to make `stored_files.tar.gz`, whose `expected.json` holds what its own readers
returned. To archive another release's files, run it in an empty directory with that release installed.
"""

import itertools
import json
import os
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import nbformat
import numpy as np
import torch

import kit
import kit.training
from kit import probes
from kit.remote import RemoteModel
from kit.studies import bias, codebook, contrastive

FEATURES = np.random.default_rng(0).normal(size=(60, 6))
VALUES = FEATURES[:, 0] + FEATURES[:, 1] ** 2
ESTIMATORS = {
    "pls": (probes.PLS(2), VALUES),
    "pca": (probes.PCA(2), VALUES),
    "curve": (probes.Curve(0, 2, bandwidth=1, rank=2, n_knots=5), VALUES),
    "leace": (probes.LEACE(), VALUES > 1),
    "inlp": (probes.INLP(max_iterations=2), VALUES > 1),
    "span_eraser": (probes.SpanEraser(), None),
    "random_eraser": (probes.RandomEraser(2), VALUES > 1),
}
SEQUENCES = np.random.default_rng(0).integers(2, 200, size=(8, 12)).tolist()
SITES = ["blocks.1.attn.hook_z"]
STUDY_SOURCE = """
import pandas as pd
import kit
run = kit.Run("study")
run.metrics(square=size**2)
run.save("rows", pd.DataFrame({"index": range(size)}))
"""


def score_prompt(lm):
    return lm.score(["The capital of France is"], [" Paris", " Rome"]).tolist()


def load_biographies():
    return contrastive.load_task("biographies", sizes=(16, 8, 8))


def build_examples(model):
    return bias.make_examples(model, bias.load_questions().questions("train", 8))


def train_tensors():
    weight = torch.zeros(3, requires_grad=True)
    options = {"steps": 4, "learning_rate": 0.1, "checkpoint": "tensors.checkpoint", "save_every": 0, "key": "key"}
    return kit.training.train({"weight": weight}, lambda step: (weight - step).square().sum(), **options)


def train_consistency():
    model = bias.load_model("base", "text")
    examples = bias.load_examples("bct_model/training_data")
    return score_prompt(bias.train(model, examples, batch_size=2, checkpoint="bct.checkpoint", save_every=0).lm)


def train_codebooks():
    model = codebook.load("frozen.safetensors", base="base")
    return score_prompt(codebook.finetune(model, SEQUENCES, steps=4, checkpoint="codebook.checkpoint", save_every=0))


def train_classifier():
    fitting = {"epochs": 1, "batch_size": 4, "checkpoint": "classifier.checkpoint", "save_every": 0}
    classifier = contrastive.load_classifier(load_biographies(), "classifier", "full", fitting=fitting)
    return classifier.logits(["She gives bedside care."]).tolist()


TRAINERS = (train_tensors, train_consistency, train_codebooks, train_classifier)


@contextmanager
def count_updates(interrupt_after=None):
    """Yield a counter of optimiser steps, and raise KeyboardInterrupt once there have been `interrupt_after`."""
    counter, original_step = itertools.count(), torch.optim.AdamW.step

    def take_step(optimizer):
        if next(counter) == interrupt_after:
            raise KeyboardInterrupt
        original_step(optimizer)

    with mock.patch.object(torch.optim.AdamW, "step", take_step):
        yield counter


def resume_training(trainer):
    with count_updates() as counter:
        return {"result": trainer(), "update_count": next(counter)}


def read_estimator(name):
    estimator = type(ESTIMATORS[name][0]).load(f"{name}.safetensors")
    fitted = {key: np.asarray(value).tolist() for key, value in vars(estimator).items() if key.endswith("_")}
    return estimator.get_params() | fitted


def read_codebook_model(name):
    model = codebook.load(f"{name}.safetensors", base="base")
    return {"scores": score_prompt(model), "codes": model.codes(SEQUENCES[:1])[SITES[0]].tolist()}


def read_trained_model():
    model = bias.load_model("bct_model", "text")
    return {"scores": score_prompt(model.lm), "trained_on": model.trained_on}


def read_classifier():
    classifier = kit.load("classifier")
    return {"labels": classifier.labels, "logits": classifier.logits(["He pleads appeals."]).tolist()}


def resume_sweep():
    """Load the finished sweep and repeat it. Another version of kit executes its runs again, and keeps the old ones."""
    paths = sorted(Path("sweep/runs").glob("*/run.json"))
    stored_table = kit.load_sweep("sweep")[["size", "square", "status"]]
    stored_rows = kit.load_sweep("sweep", "rows")
    assert kit.sweep("study", {"size": [2, 3]}, "sweep", workers=1)[stored_table.columns].equals(stored_table)
    return {
        "table": stored_table.to_dict("list"),
        "rows": stored_rows.to_dict("list"),
        "runs": [json.loads(path.read_text()) for path in paths],
    }


def replay_journal():
    """With max_requests=0, any answer that is not found in the default journal is an error."""
    with mock.patch.dict(os.environ, KIT_CACHE="cache"):
        model = RemoteModel("model", Path("base_url.txt").read_text(), max_requests=0)
        return query_endpoint(model)


def query_endpoint(model):
    greedy = model.generate(["One", "Two"], 5, stop=".", details=True)
    sampled = model.generate(["One"], temperature=0.5, top_p=0.9, seed=3, details=True)
    return [[reply.text, reply.finish_reason, reply.thinking] for reply in greedy + sampled]


READERS = {
    **{name: partial(read_estimator, name) for name in ESTIMATORS},
    **{f"{name}_codebooks": partial(read_codebook_model, name) for name in ("frozen", "finetuned")},
    **{f"{trainer.__name__}_checkpoint": partial(resume_training, trainer) for trainer in TRAINERS},
    "trained_model": read_trained_model,
    "classifier": read_classifier,
    "sweep": resume_sweep,
    "journal": replay_journal,
}


def write_files():
    from tests import servers, tiny

    for name, (estimator, targets) in ESTIMATORS.items():
        estimator.fit(FEATURES[:2] if targets is None else FEATURES, targets).save(f"{name}.safetensors")

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "max_position_embeddings": 512}
    tiny.build("llama", **sizes).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    frozen = codebook.fit(kit.load("base"), SEQUENCES, SITES, n_codes=8, k=2)
    frozen.save("frozen.safetensors")
    codebook.finetune(frozen, SEQUENCES, steps=2).save("finetuned.safetensors")

    model = bias.load_model("base", "text")
    examples = build_examples(model)
    bias.save_model(bias.train(model, examples), examples, "bct_model")
    classifier = tiny.classifier("bert", load_biographies().labels, **sizes | {"max_position_embeddings": 128})
    contrastive.save_classifier(classifier, "classifier")
    for trainer in TRAINERS:
        with suppress(KeyboardInterrupt), count_updates(interrupt_after=2):
            trainer()

    parameters = nbformat.v4.new_code_cell("size = 1", metadata={"tags": ["parameters"]})
    nbformat.write(nbformat.v4.new_notebook(cells=[parameters, nbformat.v4.new_code_cell(STUDY_SOURCE)]), "study.ipynb")
    kit.sweep("study", {"size": [2, 3]}, "sweep", workers=1)

    def answer_request(body):
        return servers.build_completion(f"{body['messages'][0]['content']} at {body['temperature']}", reasoning="Hmm")

    with servers.chat_server(answer_request) as (base_url, _), mock.patch.dict(os.environ, KIT_CACHE="cache"):
        Path("base_url.txt").write_text(base_url)
        query_endpoint(RemoteModel("model", base_url))


if __name__ == "__main__":
    import shutil
    import tempfile
    from contextlib import chdir

    write_files()
    with tempfile.TemporaryDirectory() as copy, chdir(shutil.copytree(".", Path(copy) / "files")):
        expected = {name: reader() for name, reader in READERS.items()}  # readers overwrite the checkpoints
    Path("expected.json").write_text(json.dumps(expected))
