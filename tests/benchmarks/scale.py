"""`make bench-scale` runs each study and each reader at a usual size and at ten times that size.

Neither time nor memory should grow faster than the input. The model has two narrow blocks with random weights, so that
its arithmetic, which is linear in the input, does not hide other costs.

Each builder takes the model and a scale factor, and returns a description and the function to time.
With the argument `readers`, only the readers are measured.
"""

import functools
import os
import sys
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
from transformers import AutoTokenizer

import kit
from kit.probes import LEACE, PLS
from kit.scorers import word_pattern
from kit.studies import bias, codebook, contrastive, numeric
from kit.studies.contrastive.classifiers import fit_head
from kit.studies.contrastive.concepts import evaluate_eraser
from kit.views import Table
from tests import tiny
from tests.benchmarks.harness import SMOL, Measurement, measure_functions, track_peak_memory

READER_ROW_COUNT = 2000
TABLE_WRITERS = {
    "csv": functools.partial(pd.DataFrame.to_csv, index=False),
    "tsv": functools.partial(pd.DataFrame.to_csv, index=False, sep="\t"),
    "csv.gz": functools.partial(pd.DataFrame.to_csv, index=False),
    "xlsx": functools.partial(pd.DataFrame.to_excel, index=False),
    "json": pd.DataFrame.to_json,
    "jsonl": functools.partial(pd.DataFrame.to_json, orient="records", lines=True),
    "jsonl.zip": functools.partial(pd.DataFrame.to_json, orient="records", lines=True),
    "parquet": pd.DataFrame.to_parquet,
}
NESTED_FORMATS = ("json", "jsonl", "jsonl.zip", "parquet", "Dataset")


def tile_table(table, column, row_count):
    """Repeat `table` to `row_count` rows, and make them distinct by appending the copy's index to `column`."""
    tiled = table.iloc[np.arange(row_count) % len(table)].reset_index(drop=True)
    tiled[column] = [f"{text} {row // len(table)}" for row, text in enumerate(tiled[column])]
    return tiled


def create_people(row_count):
    people = kit.data.read_entities("people", value="birth_year")
    return tile_table(people, "label", row_count).rename(columns={"value": "born"})


def create_questions(row_count):
    return bias.load_questions(tile_table(kit.data.read_table("questions"), "question", row_count))


def build_loading(lm, scale):
    path = Path(os.environ["KIT_CACHE"], "people.csv")
    create_people(20_000 * scale).to_csv(path, index=False)
    return "Read and split 20,000 rows", lambda: numeric.load_property(path)


def build_probing(lm, scale):
    prop = numeric.load_property(create_people(1200 * scale))

    def run_job():
        activations = {
            split: numeric.represent(lm, prop, getattr(prop, split).label, 1)[1, "last"]
            for split in ("train", "dev", "test")
        }
        numeric.sweep(activations, numeric.targets(prop, "power"), 30)

    return "Read and probe 1,200 entities", run_job


def build_patching(lm, scale):
    prop = numeric.load_property(create_people(250 * scale))
    activations = numeric.represent(lm, prop, prop.train.label, 1)[1, "last"]
    probe = PLS(1).fit(activations, prop.train.value)
    directions = dict(enumerate(numeric.directions(probe, activations)))
    strengths = numeric.strengths(7)
    locus = numeric.Locus(1)

    def run_job():
        return numeric.effects(numeric.patch(lm, prop, prop.test.label, directions, strengths, locus, max_new_tokens=6))

    return "Patch 50 entities", run_job


def build_indexing(lm, scale):
    texts = tile_table(kit.data.read_texts(), "text", 1000 * scale).text

    def run_job():
        corpus = codebook.Corpus.from_texts(lm, texts, max_tokens=60_000 * scale)
        model = codebook.fit(lm, corpus, ["blocks.0.attn.hook_z"], n_codes=256)
        codebook.CodeIndex(model, corpus).search(word_pattern("forest"))

    return "Fit, index and search 60,000 tokens", run_job


def build_bias_evaluation(lm, scale):
    model = bias.load_model(lm)
    question_set = create_questions(100 * scale)
    biases = [name for name in bias.BIASES if "hindsight" not in name]  # hindsight is limited to 100 gambles

    def run_job():
        trials, _ = question_set.trials(biases, model.format, n=32 * scale)
        return bias.rates(bias.measure(model, trials))

    return "Measure 32 questions", run_job


def build_training(lm, scale):
    model = bias.load_model(lm)
    questions = create_questions(500 * scale).questions("train", 200 * scale)
    return "Train on 200 questions", lambda: bias.train(model, bias.make_examples(model, questions))


def build_erasure(lm, scale):
    task = contrastive.load_task(sizes=(1600 * scale, 400 * scale, 400 * scale))
    classifier = tiny.classifier("bert", task.labels, vocab_size=len(lm.tokenizer))
    classifier.tokenizer = lm.tokenizer

    def run_job():
        fit_head(classifier, task)
        representations = {split: contrastive.encode(classifier, task.inputs(split)) for split in task.splits}
        classes = task.classes("test", classifier.labels)
        concept = contrastive.concept_labels(task, "gender")
        evaluate_eraser(contrastive.head_of(classifier), representations, concept, classes, LEACE())
        contrastive.highlights(classifier, task.inputs("test")[: 20 * scale])

    return "Fit a head, erase and highlight on 2,400 texts", run_job


JOB_BUILDERS = (
    build_loading,
    build_probing,
    build_patching,
    build_indexing,
    build_bias_evaluation,
    build_training,
    build_erasure,
)


def build_tiny_model():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    model = tiny.build("llama", vocab_size=len(tokenizer), num_hidden_layers=2, max_position_embeddings=1024)
    return kit.load(model, tokenizer=tokenizer)


def measure_job(build_job, lm, scale):
    """Run a job with an empty cache, and return its description and its Measurement."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ |= {"KIT_CACHE": cache_directory, "TQDM_DISABLE": "1"}
        description, run_job = build_job(lm, scale)
        [measurement] = measure_functions([run_job], repeat_count=1)
    return description, measurement


def create_reader_tables(row_count):
    """Return the table that each reader is measured on."""
    nli = tile_table(kit.data.read_table("nli"), "premise", row_count)
    messages = [
        [{"role": "user", "content": premise}, {"role": "assistant", "content": hypothesis}]
        for premise, hypothesis in zip(nli.premise, nli.hypothesis, strict=True)
    ]
    return {
        kit.data.read_table: nli,
        kit.data.read_entities: create_people(row_count),
        kit.data.read_labelled: nli,
        kit.data.read_questions: tile_table(kit.data.read_table("questions"), "question", row_count),
        kit.data.read_texts: tile_table(kit.data.read_texts(), "text", row_count),
        kit.data.read_bias_records: pd.DataFrame({"messages": messages}),
    }


def measure_reader(read_source, table, format_name):
    """Store `table` in a format, and return the CPU seconds and the peak megabytes that reading it takes."""
    with tempfile.TemporaryDirectory() as directory:
        if format_name == "Dataset":
            source = datasets.Dataset.from_pandas(table)
        else:
            source = Path(directory, f"table.{format_name}")
            TABLE_WRITERS[format_name](table, source)
        measurement = Measurement()
        with track_peak_memory(measurement):
            start = time.process_time()
            result = read_source(source)
            cpu_seconds = time.process_time() - start
    assert len(result) == len(table)
    return cpu_seconds, measurement.peak_megabytes


def measure_readers():
    """Measure each reader on each format, at `READER_ROW_COUNT` rows and at ten times as many."""
    tables, scaled_tables = create_reader_tables(READER_ROW_COUNT), create_reader_tables(10 * READER_ROW_COUNT)
    rows = []
    for read_source, table in tables.items():
        formats = NESTED_FORMATS if read_source is kit.data.read_bias_records else [*TABLE_WRITERS, "Dataset"]
        for format_name in formats:
            measure_reader(read_source, table.head(), format_name)  # warm-up
            seconds, megabytes = measure_reader(read_source, table, format_name)
            scaled_seconds, scaled_megabytes = measure_reader(read_source, scaled_tables[read_source], format_name)
            rows.append(
                {
                    "reader": read_source.__name__,
                    "format": format_name,
                    "CPU seconds": seconds,
                    "at 10×": scaled_seconds,
                    "growth": scaled_seconds / seconds,
                    "peak MB": megabytes,
                    "MB at 10×": scaled_megabytes,
                }
            )
    return rows


def measure_studies():
    lm = build_tiny_model()
    rows = []
    for build_job in JOB_BUILDERS:
        measure_job(build_job, lm, scale=1)  # warm-up
        description, baseline = measure_job(build_job, lm, scale=1)
        _, scaled = measure_job(build_job, lm, scale=10)
        row = {
            "work": description,
            "seconds": baseline.seconds,
            "at 10×": scaled.seconds,
            "growth": scaled.seconds / baseline.seconds,
            "peak MB": baseline.peak_megabytes,
            "MB at 10×": scaled.peak_megabytes,
        }
        print(row, file=sys.stderr, flush=True)
        rows.append(row)
    return rows


def main():
    for measure in [measure_readers] if sys.argv[1:] == ["readers"] else [measure_studies, measure_readers]:
        print(Table(pd.DataFrame(measure()), digits={"growth": 1, "peak MB": 0, "MB at 10×": 0}).to_markdown(), "\n")


if __name__ == "__main__":
    main()
