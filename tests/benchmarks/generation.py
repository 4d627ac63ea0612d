"""Benchmark generation on a CPU, with and without edits."""

import functools
import math

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import kit
from kit.hooks import Add
from tests.benchmarks import peers
from tests.benchmarks.harness import PYTHIA, SMOL, Case, Comparison, create_peer_factory, load_cpu_model

ROW_COUNTS = (1, 8, 32, 192)
PEER_BATCH_SIZE = 32
PAGE_SIZE = 32  # of transformers' paged cache, which by default takes most of the memory and long to allocate


def get_story_openings(count):
    """Return distinct prompts of 200 to 400 characters."""
    return [story[: 200 + 7 * (row % 30)] for row, story in enumerate(kit.data.read_texts().text[:count])]


def assert_same_texts(actual, expected, allowed_fraction=0.0):
    assert len(set(actual)) > 1 or len(actual) == 1, "every row has the same text, so the comparison shows nothing"
    mismatch_count = sum(text != reference for text, reference in zip(actual, expected, strict=True))
    assert mismatch_count <= allowed_fraction * len(actual), f"{mismatch_count} of {len(actual)} texts differ"


def generate_in_batches(lm, prompts, token_count):
    texts = {}
    for rows in peers.split_by_length(prompts, PEER_BATCH_SIZE):
        texts |= zip(rows, peers.generate_eagerly(lm, [prompts[row] for row in rows], token_count), strict=True)
    return [texts[row] for row in range(len(prompts))]


def generate_continuously(lm, prompts, token_count):
    config = GenerationConfig(max_new_tokens=token_count, do_sample=False, eos_token_id=lm.tokenizer.eos_token_id)
    prompt_ids = lm.encode(prompts)
    page_count = sum(math.ceil((len(ids) + token_count) / PAGE_SIZE) + 1 for ids in prompt_ids)
    batching = ContinuousBatchingConfig(page_size=PAGE_SIZE, num_blocks=2 * page_count, max_batch_tokens=512)
    outputs = lm.model.generate_batch(prompt_ids, config, batching)
    return lm.tokenizer.batch_decode([output.generated_tokens for output in outputs.values()], skip_special_tokens=True)


def build_generation(model_name, large, row_count):
    lm, prompts, token_count = load_cpu_model(model_name), get_story_openings(row_count), 1000 if large else 100
    peer_functions = {
        "generate": peers.generate_eagerly,
        "static cache": functools.partial(peers.generate_eagerly, cache_implementation="static", disable_compile=True),
        "continuous batching": generate_continuously,
    }
    if row_count > PEER_BATCH_SIZE:
        peer_functions[f"generate, {PEER_BATCH_SIZE} rows at a time"] = generate_in_batches
    return Comparison(
        f"Generate {row_count} × {token_count:,} tokens",
        lambda: lm.generate(prompts, token_count),
        {name: create_peer_factory(function, lm, prompts, token_count) for name, function in peer_functions.items()},
        functools.partial(assert_same_texts, allowed_fraction=0.05),  # rounding can break a near-tie either way
    )


def compare_edited_generation(lm, row_count, token_count):
    """The vectors are zero, which costs the same as any others, and makes the two results comparable."""
    prompts = get_story_openings(row_count)
    edits = [Add(f"blocks.{layer}.hook_resid_post", torch.zeros(lm.d_model)) for layer in range(lm.n_layers)]
    return Comparison(
        f"Generate {row_count} × {token_count:,} tokens, an `Add` in every layer",
        lambda: lm.generate(prompts, token_count, edits=edits),
        {"`kit`, unedited": create_peer_factory(lm.generate, prompts, token_count)},
        assert_same_texts,
        repeat_count=2,
    )


def build_edited_generation(model_name, large):
    return compare_edited_generation(load_cpu_model(model_name), 32 if large else 8, token_count=50)


CASES = {
    f"generate_{row_count}": Case(
        functools.partial(build_generation, row_count=row_count), 2 if row_count > 1 else 1, (SMOL, PYTHIA)
    )
    for row_count in ROW_COUNTS
} | {"add": Case(build_edited_generation, target_ratio=1 / 1.1)}
