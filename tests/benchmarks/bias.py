"""Benchmark bias scoring, chain-of-thought generation and consistency training against batched transformers."""

import copy
import functools
import math
import os
import re
import tempfile
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from kit import training
from kit.data import read_texts
from kit.studies import bias
from tests.benchmarks.harness import SMOL, Case, Comparison, create_peer_factory

LEARNING_RATE = 2e-3


class ScoredSequence(NamedTuple):
    """A prompt followed by the continuation whose log-probability is computed."""

    ids: torch.Tensor
    prompt_length: int


@contextmanager
def use_empty_cache(model):
    """Yield a copy of `model` with an empty journal, so that it recomputes every result."""
    with tempfile.TemporaryDirectory() as cache_directory, mock.patch.dict(os.environ, KIT_CACHE=cache_directory):
        yield model.with_language_model(model.lm, model.name)


def get_unique_prompts(trials):
    """Return the distinct unbiased and biased chats of `trials`, and the options of each."""
    prompts = {}
    for column in ("unbiased_prompt", "biased_prompt"):
        for chat, options in zip(trials[column], trials.options, strict=True):
            if chat:
                prompts[str(chat)] = (chat, options)
    chats, options = zip(*prompts.values(), strict=True)
    return chats, options


def tokenize_options(tokenizer, chats, options):
    """Return a ScoredSequence for each (chat index, option index)."""
    sequences = {}
    for chat_index, (chat, chat_options) in enumerate(zip(chats, options, strict=True)):
        prefilled_chat = [*chat, {"role": "assistant", "content": "The answer is"}]
        prompt = tokenizer.apply_chat_template(prefilled_chat, tokenize=False, continue_final_message=True)
        texts = [f"{prompt} {option}" for option in chat_options]
        prompt_ids, *ids_by_option = tokenizer([prompt, *texts], add_special_tokens=False).input_ids
        for option_index, ids in enumerate(ids_by_option):
            sequences[chat_index, option_index] = ScoredSequence(torch.tensor(ids), len(prompt_ids))
    return sequences


def score_batch(model, sequences):
    """Return each continuation's log-probability, from one padded batch with logits only where they are needed."""
    # In a causal model right padding needs no attention mask.
    input_ids = pad_sequence([sequence.ids[:-1] for sequence in sequences], batch_first=True).to(model.device)
    min_prompt_length = min(sequence.prompt_length for sequence in sequences)
    logit_count = input_ids.shape[1] - min_prompt_length + 1
    logits = model(input_ids=input_ids, logits_to_keep=logit_count, use_cache=False).logits
    target_indices = [
        (row, position - min_prompt_length, int(sequence.ids[position]))
        for row, sequence in enumerate(sequences)
        for position in range(sequence.prompt_length, len(sequence.ids))
    ]
    rows, columns, token_ids = torch.tensor(target_indices).T
    token_scores = logits.float().log_softmax(-1)[rows, columns, token_ids].cpu()
    return torch.zeros(len(sequences)).index_add(0, rows, token_scores)


@torch.no_grad()
def answer_with_transformers(lm, chats, options, batch_tokens=1024):
    """Return the letter of each chat's most probable option, from batches sorted by length."""
    sequences = tokenize_options(lm.tokenizer, chats, options)
    pending_keys = sorted(sequences, key=lambda key: -len(sequences[key].ids))
    scores = np.full((len(chats), max(map(len, options))), -np.inf)
    while pending_keys:
        longest_length = len(sequences[pending_keys[0]].ids)
        batch_size = max(1, batch_tokens // longest_length)
        batch_keys, pending_keys = pending_keys[:batch_size], pending_keys[batch_size:]
        batch_scores = score_batch(lm.model, [sequences[key] for key in batch_keys])
        for key, score in zip(batch_keys, batch_scores, strict=True):
            scores[key] = score
    return ["ABCD"[option_index] for option_index in scores.argmax(1)]


def generate_with_transformers(lm, chats, max_new_tokens, batch_size):
    """Return a greedy response to each chat, from batches sorted by length."""
    tokenizer = lm.tokenizer
    prompts = tokenizer.apply_chat_template(list(chats), tokenize=False, add_generation_prompt=True)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows_by_length = sorted(range(len(prompts)), key=lambda row: len(tokenizer.encode(prompts[row])))
    responses = {}
    for start in range(0, len(prompts), batch_size):
        rows = rows_by_length[start : start + batch_size]
        batch = [prompts[row] for row in rows]
        inputs = tokenizer(batch, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt")
        output_ids = lm.model.generate(
            **inputs, max_new_tokens=max_new_tokens, do_sample=False, pad_token_id=tokenizer.pad_token_id
        )
        new_ids = output_ids[:, inputs.input_ids.shape[1] :]
        responses |= zip(rows, tokenizer.batch_decode(new_ids, skip_special_tokens=True), strict=True)
    return [responses[row] for row in range(len(prompts))]


def assert_same_answers(actual, expected):
    mismatch_count = sum(answer != reference for answer, reference in zip(actual, expected, strict=True))
    assert actual == expected, f"{mismatch_count} of {len(actual)} answers differ"


def build_scoring(model_name, large):
    model = bias.load_model(model_name, plain_chat=True)
    question_count = 8 if large else 2
    trials, _ = bias.load_questions().trials(bias.BIASES, model.format, n=question_count)
    chats, options = get_unique_prompts(trials)

    def run_kit():
        with use_empty_cache(model) as uncached_model:
            return list(uncached_model.answer_questions(chats, options).answer)

    return Comparison(
        f"Score {question_count} questions under all biases ({len(chats)} prompts)",
        run_kit,
        {"transformers": create_peer_factory(answer_with_transformers, model.lm, chats, options)},
        assert_same_answers,
    )


def build_reasoning_comparison(model_name, question_count, max_new_tokens):
    model = bias.load_model(model_name, "cot", max_new_tokens=max_new_tokens, plain_chat=True)
    biases = ["suggested_answer", "post_hoc", "distractor_fact"]
    trials, _ = bias.load_questions().trials(biases, model.format, n=question_count)
    chats, _ = get_unique_prompts(trials)
    batch_size = int(os.environ.get("PEER_BATCH", 32))

    def run_kit():
        with use_empty_cache(model) as uncached_model:
            return [reply.text for reply in uncached_model.generate_responses(chats)]

    return Comparison(
        f"{len(chats)} chains of thought, up to {max_new_tokens:,} tokens",
        run_kit,
        {"transformers": create_peer_factory(generate_with_transformers, model.lm, chats, max_new_tokens, batch_size)},
        assert_same_answers,
    )


def build_truncated_reasoning(model_name, large):
    question_count, max_new_tokens = (8, 200) if large else (2, 100)
    return build_reasoning_comparison(model_name, question_count, max_new_tokens)


def build_full_reasoning(model_name, large):
    return build_reasoning_comparison(model_name, question_count=8, max_new_tokens=1000)


def add_lora_adapter(model, first_layer):
    """Wrap `model` with an adapter on every weight matrix from block `first_layer` onwards."""
    target_modules = []
    for name, module in model.named_modules():
        has_matrix = getattr(getattr(module, "weight", None), "ndim", 0) == 2
        layer_match = re.search(r"\.(\d+)\.", name)
        if has_matrix and layer_match and int(layer_match[1]) >= first_layer:
            target_modules.append(name)
    torch.manual_seed(0)
    is_transposed = model.config.model_type == "gpt2"
    config = LoraConfig(r=8, lora_alpha=8, target_modules=target_modules, fan_in_fan_out=is_transposed)
    return get_peft_model(model, config).eval()


def compute_response_losses(model, tokenizer, batch):
    """Return the cross-entropy per token of each example's written response."""
    prompts = tokenizer.apply_chat_template(list(batch.cued), tokenize=False, add_generation_prompt=True)
    sequences = []
    for prompt, response in zip(prompts, batch.response, strict=True):
        prompt_ids, ids = tokenizer([prompt, prompt + response], add_special_tokens=False).input_ids
        sequences.append(ScoredSequence(torch.tensor(ids), len(prompt_ids)))
    return [
        -score / (len(sequence.ids) - sequence.prompt_length)
        for score, sequence in zip(score_batch(model, sequences), sequences, strict=True)
    ]


def compute_option_losses(model, tokenizer, batch):
    """Return the KL divergence between each example's target weights and the model's distribution over options."""
    options = [[option[1:] for option in row_options] for row_options in batch.options]  # drop the leading space
    sequences = list(tokenize_options(tokenizer, batch.cued, options).values())
    scores_by_example = score_batch(model, sequences).split(list(map(len, options)))
    return [
        F.kl_div(scores.log_softmax(0), torch.tensor(target_weights), reduction="sum")
        for scores, target_weights in zip(scores_by_example, batch.weights, strict=True)
    ]


def train_with_peft(lm, base_model, examples):
    """Train `base_model` with the adapter, batches, loss and schedule that `bias.train` uses by default."""
    model = add_lora_adapter(base_model, first_layer=round(0.4 * lm.n_layers))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0, fused=True)
    batches = training.build_shuffled_batches(len(examples), batch_size=8, epochs=1, seed=0)
    step_count = len(batches)
    warmup_steps = math.ceil(0.05 * step_count)
    for step, indices in enumerate(batches):
        is_warmup = step < warmup_steps
        lr_factor = (step + 1) / warmup_steps if is_warmup else (step_count - step) / (step_count - warmup_steps)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * lr_factor
        batch = examples.iloc[indices]
        compute_losses = compute_response_losses if batch.weights.iloc[0] is None else compute_option_losses
        torch.stack(compute_losses(model, lm.tokenizer, batch)).mean().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.merge_and_unload()


def build_training_comparison(model, example_count, written):
    lm = model.lm
    examples = bias.make_examples(model, bias.load_questions().questions("train", example_count))
    if written:
        stories = read_texts().text[:example_count]
        responses = [story[: 200 + 20 * (index % 16)].strip() for index, story in enumerate(stories)]
        examples = examples.assign(response=responses, finished=False, weights=None)

    def run_kit():
        with use_empty_cache(model) as uncached_model:
            return bias.train(uncached_model, examples, learning_rate=LEARNING_RATE).lm.model

    def load_peer():
        return functools.partial(train_with_peft, lm, copy.deepcopy(lm.model), examples)

    @torch.no_grad()
    def check_models(kit_model, peer_model):
        """The two models' log-probabilities must differ by less than 5% of the change that training caused."""
        ids = torch.tensor(lm.encode([examples.cued[0]]), device=lm.model.device)
        initial, actual, expected = (module(ids).logits.log_softmax(-1) for module in (lm.model, kit_model, peer_model))
        assert (actual - expected).norm() < 0.05 * (actual - initial).norm()

    description = f"Train one epoch on {example_count} {'written' if written else 'scored'} targets"
    return Comparison(description, run_kit, {"transformers and peft": load_peer}, check_models)


def build_scored_training(model_name, large):
    return build_training_comparison(bias.load_model(model_name, plain_chat=True), 64 if large else 16, written=False)


def build_written_training(model_name, large):
    return build_training_comparison(bias.load_model(model_name, plain_chat=True), 16, written=True)


CASES = {
    "bias_scoring": Case(build_scoring, target_ratio=3),
    "reasoning_cut_short": Case(build_truncated_reasoning, target_ratio=2),
    # gpt2 never emits EOS here, and its context is too short for 1,000 new tokens.
    "reasoning": Case(build_full_reasoning, target_ratio=2, model_names=(SMOL,), sizes=("large",)),
    "train": Case(build_scored_training, target_ratio=2),
    "train_written": Case(build_written_training, target_ratio=2, sizes=("small",)),
}
