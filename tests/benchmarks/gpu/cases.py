"""The work that is timed. Each case takes a model and a size, and returns a Comparison."""

import itertools

import torch

import kit
from kit.hooks import Add, Span
from kit.studies import bias, codebook
from tests.benchmarks import peers
from tests.benchmarks.bias import build_training_comparison, get_unique_prompts
from tests.benchmarks.generation import assert_same_texts, get_story_openings
from tests.benchmarks.harness import Comparison, create_peer_factory
from tests.tiny import assert_close

GRAPH_PEER = "CUDA graph"


def get_names(count):
    people = kit.data.read_entities("people", value="birth_year").label
    first_names, last_names = (dict.fromkeys(name.split()[index] for name in people) for index in (0, -1))
    names = [f"{first} {last}" for first, last in itertools.product(first_names, last_names)]
    return [names[index] for index in torch.randperm(len(names), generator=torch.Generator().manual_seed(0))[:count]]


def build_generation(lm, row_count, token_count):
    prompts = get_story_openings(row_count)
    return Comparison(
        f"Generate {row_count} × {token_count:,} tokens",
        lambda: lm.generate(prompts, token_count),
        {
            "eager `generate`": create_peer_factory(peers.generate_eagerly, lm, prompts, token_count),
            GRAPH_PEER: create_peer_factory(peers.generate_with_graph, lm, prompts, token_count),
        },
        assert_same_texts,
    )


def build_patching(lm, entity_count, strength_count):
    suffix = " born? Answer: In the year"
    middle_layer = round(0.4 * lm.n_layers)
    layers = range(max(middle_layer - 2, 0), min(middle_layer + 3, lm.n_layers))
    names = [name for name in get_names(entity_count) for _ in range(strength_count)]
    prompts = [f"In what year was {name}{suffix}" for name in names]
    direction = torch.randn(lm.d_model, generator=torch.Generator().manual_seed(0))
    vectors = torch.linspace(-1, 1, strength_count).repeat(entity_count)[:, None] * direction
    spans = [Span(name, window=(2, 1)) for name in names]
    edit = Add([f"blocks.{layer}.hook_resid_post" for layer in layers], vectors, at=spans)
    name_end = -len(lm.tokenizer.encode(suffix))
    positions = slice(name_end - 3, name_end + 1)
    return Comparison(
        f"Patch {strength_count} strengths × {entity_count} people, 6 tokens",
        lambda: lm.generate(prompts, 6, edits=[edit]),
        {
            "hooks": create_peer_factory(
                peers.patch_with_hooks, lm, prompts, vectors, layers, positions, 6, batch_size=1024
            )
        },
        assert_same_texts,
    )


def build_steering(lm, code_count, token_count, temperature):
    sites = [f"blocks.{layer}.attn.hook_z" for layer in range(lm.n_layers)]
    model = codebook.attach(lm, sites, n_codes=code_count, k=8, skip_first=False)
    model.move_codebooks()
    topics = [[codebook.Code(topic, layer, topic) for layer in range(lm.n_layers)] for topic in range(7)]
    conditions = {index: codebook.replace(codes) for index, codes in enumerate([[], *topics])}
    openings = ["Once", "Once upon a time,", "Once there was a", "A long time ago,"]
    rows = list(itertools.product([[], *topics], openings, range(10)))
    prompts = [lm.tokenizer.eos_token + opening for _, opening, _ in rows]
    codes_by_row = [codes for codes, _, _ in rows]
    sampling = {"do_sample": True, "top_k": 0, "temperature": temperature} if temperature else {}

    def sample_table():
        samples = codebook.sample(model, openings, conditions, max_new_tokens=token_count, temperature=temperature)
        return samples.completion.tolist()

    return Comparison(
        f"Steer 8 conditions × 4 prompts × 10 samples × {token_count} tokens",
        sample_table,
        {"hooks": create_peer_factory(peers.steer_with_hooks, model, prompts, codes_by_row, token_count, **sampling)},
        assert_same_texts,
    )


def build_reading(lm, entity_count):
    suffix = " born? Answer with one word."
    layer = round(0.3 * lm.n_layers)
    names = get_names(entity_count)
    prompts = [f"In what year was {name}{suffix}" for name in names]
    position = -1 - len(lm.tokenizer.encode(suffix))
    return Comparison(
        f"Read {entity_count:,} people at 30% depth",
        lambda: lm.read(prompts, f"blocks.{layer}.hook_resid_post", at=names),
        {"hooks": create_peer_factory(peers.read_with_hooks, lm, prompts, layer, position, batch_size=512)},
        assert_close,
    )


def build_scoring(lm, question_count):
    model = bias.load_model(lm, "letter")
    letters = list("ABCD")
    trials, _ = bias.load_questions().trials(bias.BIASES, model.format, n=question_count)
    unique_chats, _ = get_unique_prompts(trials)
    chats = [model.prefilled(chat, model.format) for chat in unique_chats]
    return Comparison(
        f"Score {question_count} questions under all biases ({len(chats):,} prompts)",
        lambda: lm.score(chats, letters),
        {"transformers": create_peer_factory(peers.score_letters, lm, chats, letters, batch_size=32)},
        assert_close,
    )


def build_training(lm, example_count):
    return build_training_comparison(bias.load_model(lm, "text"), example_count, written=True)
