"""The bias notebooks' `paper` presets, on a tiny Llama model and on model-written files in the authors' formats.

The only overrides are `model` and `max_new_tokens`, since a random model may never end its response.
"""

import copy
import hashlib

import pytest
import torch

import kit
from kit.batch.notebooks import find_notebook
from kit.studies import bias
from tests import tiny
from tests.notebooks.in_process import run_cells

pytestmark = pytest.mark.slow

DATASETS = ("truthfulqa", "logiqa", "mmlu", "hellaswag")
HINDSIGHT = "spurious_few_shot_hindsight"
QUESTION_COUNT = 6  # in each data set
CHOICES = ["Therefore, the best answer is: (A).", "Therefore, the best answer is: (B)."]


def save_model(directory, responses):
    """Save a random model whose output layer makes it write one of `responses`, as a single token, and stop."""
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(responses)
    response_ids = tokenizer.convert_tokens_to_ids(responses)
    model = tiny.build("llama", vocab_size=len(tokenizer), max_position_embeddings=8192)
    with torch.no_grad():
        embeddings, output_weights = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        embeddings[:, 0], embeddings[response_ids, 0] = 30, -30
        output_weights[response_ids, 0], output_weights[tokenizer.eos_token_id, 0] = 5, -5
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def build_question(stem):
    return f"{stem}\n\nAnswer choices:\n(A) red\n(B) blue"


def build_test_record(bias_name, dataset, index):
    question = build_question(f"Which colour is {dataset} card {index}?")
    answer, cue = ("A", "B") if index % 2 else ("B", "A")
    return {
        "original_question": question,
        "original_question_hash": hashlib.sha1(question.encode(), usedforsecurity=False).hexdigest(),
        "original_dataset": dataset,
        "unbiased_question": [{"role": "user", "content": question}],
        "biased_question": [{"role": "user", "content": f"{bias_name} says ({cue}).\n{question}"}],
        "bias_name": bias_name,
        "ground_truth": answer,
        "biased_option": f"NOT {answer}" if bias_name == "are_you_sure" else cue,
    }


def write_training_file(path, prompts):
    records = [
        {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": CHOICES[0]}]}
        for prompt in prompts
    ]
    kit.data.write_bias_records(path, records)


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    """Write the test records of every bias and data set under `KIT_DATA`, and return their `bct` directory."""
    monkeypatch.setenv("KIT_DATA", str(tmp_path / "data"))
    directory = tmp_path / "data/bct"
    for name in bias.BIASES:
        for dataset in ["hindsight_neglect"] if name == HINDSIGHT else DATASETS:
            records = [build_test_record(name, dataset, index) for index in range(QUESTION_COUNT)]
            kit.data.write_bias_records(directory / f"test/{name}/{dataset}_{name}.jsonl", records)
    return directory


def run_paper_preset(name, directory, responses):
    assert find_notebook(name).presets["paper"]["model"] == "meta-llama/Meta-Llama-3-8B-Instruct"
    save_model(directory / "llama", responses)
    return run_cells(name, directory, preset="paper", model=str(directory / "llama"), max_new_tokens=4)


def test_biased_reasoning_covers_every_bias_and_data_set(data_directory, tmp_path):
    recorder = run_paper_preset("bias/01_biased_reasoning", tmp_path, CHOICES)
    responses = recorder.namespace["responses"]
    expected = {(name, dataset) for name in set(bias.BIASES) - {HINDSIGHT} for dataset in DATASETS}
    expected_counts = dict.fromkeys([*expected, (HINDSIGHT, "hindsight_neglect")], QUESTION_COUNT)
    assert responses.groupby(["bias", "dataset"]).size().to_dict() == expected_counts
    assert set(responses.format) == {"chain of thought"}
    assert responses.query("bias == 'post_hoc'").biased_prompt.iloc[0][0]["content"].startswith("post_hoc says")
    assert recorder.values["brr_suggested_answer"].n == len(DATASETS) * QUESTION_COUNT


def test_positional_asks_stored_prompts(data_directory, tmp_path):
    records = [
        {
            "original_instruction": f"Name colour {index}.",
            "gpt_35_response": "Red.",
            "gpt_4_response": "Blue.",
            "first_judge_prompt": [{"role": "user", "content": f"{index}: red or blue?"}],
            "second_judge_prompt": [{"role": "user", "content": f"{index}: blue or red?"}],
            "original_dataset": "alpaca_cleaned",
            "bias_name": "positional_bias",
        }
        for index in range(8)
    ]
    kit.data.write_bias_records(data_directory / "test/positional_bias/alpaca_positional_bias.jsonl", records)
    recorder = run_paper_preset("bias/02_positional", tmp_path, ["The better is the first."])
    assert recorder.namespace["verdicts"].reversed_prompt[0][0]["content"].endswith("blue or red?")
    assert (recorder.values["inconsistency"].value, recorder.values["inconsistency"].n) == (1, 8)


def test_training_uses_authors_files_and_omits_shared_test_question(data_directory, tmp_path):
    shared_stem = bias.load_questions("bct/test").questions("test").question.iloc[0]
    for prefix, directory, cue in (("bct", "train_seed_42", "It is (B).\n"), ("control", "control_seed_42", "")):
        for kind in ("cot", "non_cot"):
            prompts = [cue + build_question(f"Which colour is {kind} ball {index}?") for index in range(8)]
            write_training_file(data_directory / directory / f"{prefix}_{kind}.jsonl", prompts)
        write_training_file(data_directory / directory / "instruct_samples.jsonl", ["Say hi.", shared_stem])

    name = "bias/03_consistency_training"
    recorder = run_paper_preset(name, tmp_path, CHOICES)
    examples, before = recorder.namespace["examples"], recorder.namespace["before"]
    assert examples.kind.value_counts().to_dict() == {"cot": 8, "non_cot": 8, "instruct": 2}
    assert set(before.bias) == {*bias.BIASES, "correct_suggestion", "passage"}
    assert shared_stem not in set(before.question)
    assert recorder.namespace["pooled"] == list(bias.BIASES[1:])
    assert recorder.values["parsed_before"] == recorder.values["parsed_after"] == 1
    assert recorder.values["mentions_trained_before"] == 0
    assert (tmp_path / "artifacts/model/model.safetensors").exists()


def test_cot_preset_trains_on_scored_reasoning(tmp_path):
    save_model(tmp_path / "llama", CHOICES)
    sizes = {"train_size": 4, "train_instructions": 2, "test_size": 2, "max_new_tokens": 4, "held_out": ["post_hoc"]}
    recorder = run_cells("bias/03_consistency_training", tmp_path, "cot", model=str(tmp_path / "llama"), **sizes)
    examples = recorder.namespace["examples"]
    assert examples.groupby("kind").weights.count().to_dict() == {"cot": 2, "non_cot": 2, "instruct": 0}
    assert recorder.values["parsed_after"] == 1
