"""Benchmark encoding, the steering table and code search."""

import itertools

import numpy as np
import torch
from torch.nn import functional as F

from kit.data import read_texts
from kit.probes import Codebook
from kit.scorers import word_pattern
from kit.studies import codebook
from kit.studies.codebook import Code
from kit.studies.codebook.codes import parse_site_name
from tests.benchmarks import peers
from tests.benchmarks.generation import assert_same_texts
from tests.benchmarks.harness import PYTHIA, SMOL, Case, Comparison, create_peer_factory, load_cpu_model

OPENINGS = ["", "Once upon a time,", "Once there was a", "A long time ago,"]
NEW_TOKENS = 200  # as in the tutorial
SAMPLE_COUNT = 10  # the default of `codebook.sample`
CODE_COUNT = 2048


def encode_per_head(quantizer, unit_codes, activations):
    """Map `activations` [tokens, heads, d_head] to code ids [tokens, heads, k], with one matmul and top-k per head."""
    ids_by_head = []
    for head in range(quantizer.groups):
        normalized = F.layer_norm(
            activations[:, head], activations.shape[-1:], quantizer.gain[head], quantizer.bias[head]
        )
        ids_by_head.append((normalized @ unit_codes[head].T).topk(quantizer.k).indices)
    return torch.stack(ids_by_head, dim=1)


def assert_similar_ids(actual, expected):
    """Allow 0.1% of the ids to differ, because rounding can break a near-tie either way."""
    assert (torch.as_tensor(actual) == torch.as_tensor(expected)).float().mean() > 0.999


def build_encoding(model_name, large):
    torch.manual_seed(0)
    token_count, head_count, code_count = (512, 16, 25000) if large else (4096, 9, 2048)
    quantizer = Codebook(head_count * 64, code_count, groups=head_count).requires_grad_(False)
    activations = torch.randn(token_count, head_count, 64)
    unit_codes = F.normalize(quantizer.codes, dim=-1)
    return Comparison(
        f"Encode {token_count:,} tokens against {head_count} × {code_count:,} codes",
        lambda: quantizer.encode(activations),
        {"matmul and top-k per head": create_peer_factory(encode_per_head, quantizer, unit_codes, activations)},
        assert_similar_ids,
        repeat_count=4,
    )


def build_steering(model_name, large):
    """The large input is the tutorial's table. Speed does not depend on the codes' quality, so they are random."""
    lm = load_cpu_model(model_name)
    openings, topic_count = (OPENINGS, 7) if large else (OPENINGS[:2], 1)
    model = codebook.attach(lm, codebook.sites_at(lm), n_codes=CODE_COUNT, skip_first=False)
    layers = [parse_site_name(site)[0] for site in model.codebooks]
    topics = [[]] + [
        [Code(100 * topic + index, layer=layers[index % len(layers)], head=index % 8) for index in range(24)]
        for topic in range(topic_count)
    ]
    conditions = {index: codebook.replace(codes) for index, codes in enumerate(topics)}
    start = lm.tokenizer.decode(codebook.with_start(lm, [""])[0])

    def sample_with_hooks(sample_count, token_count, **sampling):
        rows = list(itertools.product(topics, openings, range(sample_count)))
        prompts, codes_by_row = [start + opening for _, opening, _ in rows], [codes for codes, _, _ in rows]
        return peers.steer_with_hooks(model, prompts, codes_by_row, token_count, **sampling)

    def check_samples(kit_samples, peer_texts):
        """Samples cannot match, so compare their count and length, and the greedy text of every condition."""
        assert len(kit_samples) == len(peer_texts)
        assert kit_samples.completion.str.len().mean() > 0.8 * np.mean(list(map(len, peer_texts)))
        greedy = codebook.sample(model, openings, conditions, n_samples=1, max_new_tokens=6, temperature=0)
        assert_same_texts(greedy.completion.tolist(), sample_with_hooks(1, 6), allowed_fraction=0.05)

    sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0}
    static_cache = {"cache_implementation": "static", "disable_compile": True}
    return Comparison(
        f"Steer {len(conditions)} conditions × {len(openings)} prompts × {SAMPLE_COUNT} samples × {NEW_TOKENS} tokens",
        lambda: codebook.sample(model, openings, conditions, max_new_tokens=NEW_TOKENS),
        {
            "hooks": create_peer_factory(sample_with_hooks, SAMPLE_COUNT, NEW_TOKENS, **sampling),
            "hooks, static cache": create_peer_factory(
                sample_with_hooks, SAMPLE_COUNT, NEW_TOKENS, **sampling, **static_cache
            ),
        },
        check_samples,
    )


def search_by_scanning(index, pattern):
    """Return each codebook's five most precise codes for `pattern`, by counting over all of its ids."""
    positive_indices = index.corpus.find(pattern)
    codes = []
    for site, site_ids in index.ids.items():
        layer, _ = parse_site_name(site)
        for head, head_ids in enumerate(site_ids):
            total_counts = np.bincount(head_ids.ravel(), minlength=CODE_COUNT)
            positive_counts = np.bincount(head_ids[positive_indices].ravel(), minlength=CODE_COUNT)
            is_candidate = (positive_counts > 0.01 * len(positive_indices)) & (total_counts >= 3)
            precision = np.where(is_candidate, positive_counts / total_counts.clip(1), 0)
            best_ids = np.lexsort((-positive_counts, -precision))[:5]
            codes += [Code(int(code_id), layer, head) for code_id in best_ids if precision[code_id] > 0.5]
    return codes


def assert_same_codes(kit_table, peer_codes):
    assert len(peer_codes) >= 63  # one for each codebook
    assert set(kit_table.code) == set(peer_codes)


def build_code_search(model_name, large):
    """Search synthetic ids, in which the token determines seven of eight slots. The model only sets the shapes."""
    lm = load_cpu_model(model_name)
    rng = np.random.default_rng(0)
    pattern = word_pattern("forest")
    corpus = codebook.Corpus.from_texts(lm, itertools.cycle(read_texts().text), max_tokens=10**6 if large else 60_000)
    model = codebook.attach(lm, codebook.sites_at(lm), n_codes=CODE_COUNT)
    code_ids_by_token = rng.integers(2000, size=(corpus.ids.max() + 1, lm.n_heads, 8), dtype=np.int16)
    matching_token_ids = corpus.ids[corpus.find(pattern)]
    code_ids_by_token[matching_token_ids, :, 0] = CODE_COUNT - 1  # no other token has this code

    def generate_chunks():
        for token_ids in np.array_split(corpus.ids, 20):
            code_ids = code_ids_by_token[token_ids]  # [tokens, heads, slots]
            code_ids[..., -1] = rng.integers(2000, size=code_ids.shape[:2])
            yield dict.fromkeys(model.codebooks, code_ids)

    index = codebook.CodeIndex(model, corpus, generate_chunks())
    return Comparison(
        f"Find a word's codes in {len(corpus.ids) / 1000:,.0f} thousand tokens × 63 codebooks",
        lambda: index.search(pattern),
        {"NumPy scan": create_peer_factory(search_by_scanning, index, pattern)},
        assert_same_codes,
        repeat_count=2,
    )


CASES = {
    "encode_codes": Case(build_encoding, target_ratio=2, model_names=(None,)),
    "steering": Case(build_steering, target_ratio=2, model_names=(SMOL, PYTHIA)),
    "code_search": Case(build_code_search, target_ratio=10, model_names=(SMOL,)),
}
