import numpy as np
import pandas as pd
import pytest
import torch

from kit.hooks import Add, ProjectOut, Replace
from kit.scorers import Verdict, estimate, word_pattern
from kit.studies import codebook
from kit.studies.codebook import Code, CodeIndex, Corpus
from kit.studies.codebook.compilation import resolve_code
from tests.tiny import PROMPTS

SITE = "blocks.1.hook_resid_post"
VECTORS = 3 * torch.randn(2, 32, generator=torch.Generator().manual_seed(0))


def test_choose_codes_returns_the_shortest_list_that_reaches_the_rate(model):
    index = CodeIndex(model, Corpus.from_texts(model, PROMPTS))
    texts = model.encode(["Hi Rome Anna", "Paris is known"])
    word_id = model.encode([" born"])[0][-1]

    def compute_probability(codes):
        rows = [model.intervene(codebook.replace(codes)).forward([ids])[0].softmax(-1)[:, word_id] for ids in texts]
        return torch.cat(rows).mean().item()

    rate = 3 * compute_probability([])
    chosen = codebook.choose_codes(index, "born", texts, rate=rate)
    selected = list(chosen.code)
    assert compute_probability(selected[:-1]) < rate <= compute_probability(selected)
    assert chosen.rate.tolist() == pytest.approx([compute_probability(selected)] * len(selected), rel=1e-4)
    controls = [codebook.random_codes(model, selected, index, seed) for seed in range(9)]
    assert [(code.layer, code.head) for code in controls[0]] == [(code.layer, code.head) for code in selected]
    assert sorted(map(compute_probability, controls))[4] < rate
    assert all(weight.grad is None for weight in model.model.parameters())


def test_choose_codes_has_no_default_limit_and_reports_an_unreachable_rate(model):
    wide = codebook.attach(model.unquantised, codebook.sites_at(model, (0, 1)), n_codes=64, k=16)
    index, texts = CodeIndex(wide, Corpus.from_texts(wide, PROMPTS)), wide.encode(["Hi Rome Anna"])
    word_id = wide.encode([" born"])[0][-1]

    def compute_probability(codes):
        return wide.intervene(codebook.replace(codes)).forward(texts)[0].softmax(-1)[:, word_id].mean().item()

    limited = codebook.choose_codes(index, "born", texts, rate=1, max_codes=63).code
    with pytest.warns(UserWarning, match="reaches rate=1, and the closest gives"):
        closest = codebook.choose_codes(index, "born", texts, rate=1).code
    rate = (compute_probability(limited) + compute_probability(closest)) / 2
    selected = codebook.choose_codes(index, "born", texts, rate=rate).code
    assert len(limited) == 63 < len(selected)
    assert compute_probability(selected[:-1]) < rate <= compute_probability(selected)


def test_rank_codes_effect_is_the_derivative_towards_each_code(model):
    index = CodeIndex(model, Corpus.from_texts(model, PROMPTS))
    texts = model.encode(["Hi Rome Anna", "Paris"])
    ranked = codebook.rank_codes(index, "born", texts, lambda logits: logits[:, 7].sum(), repeats=1)
    assert ranked.effect.is_monotonic_decreasing
    assert ranked.effect.min() > 0

    best = ranked.code[0]
    site, _ = resolve_code(model.codebooks, best)
    vectors = model.codebooks[site].codes[best.head].detach()
    average = torch.tensor(np.average(vectors, axis=0, weights=index.counts[site][best.head])).float()
    scale = torch.zeros((), requires_grad=True)
    shift = scale * (vectors[best.code] - average) / model.codebooks[site].k
    edit = Add(site, shift, heads=best.head, at=slice(1, None))
    sum(model.forward([ids], edits=[edit])[0, :, 7].sum() for ids in texts).backward()
    assert ranked.effect[0] == pytest.approx(scale.grad.item(), rel=1e-3)


def test_random_codes_preserves_repetitions(model):
    first, second, third = Code(1, 1, 0), Code(2, 1, 0), Code(1, 1, 2)
    controls = [
        codebook.random_codes(model, [first, first, second, third, first, third], seed=seed) for seed in range(9)
    ]
    assert all(control[0] == control[1] == control[4] and control[3] == control[5] for control in controls)
    assert len({control[0] for control in controls}) > 1
    assert any(control[0] != control[2] for control in controls)


def test_sample_applies_conditions_by_row(model):
    intervention = codebook.fill([Code(5, 1, head) for head in range(4)])
    samples = codebook.sample(
        model, ["", "Hi"], {"baseline": None, "steered": intervention}, n_samples=2, max_new_tokens=4, temperature=0
    )
    baseline = model.generate(["", "", "Hi", "Hi"], 4)
    steered = model.intervene(intervention).generate(["", "", "Hi", "Hi"], 4)
    assert samples.completion.tolist() == baseline + steered != baseline + baseline


def test_sample_ends_an_intervention_after_until_matches(model):
    codes = [Code(5, 1, head) for head in range(4)]
    options = {"n_samples": 1, "max_new_tokens": 9, "temperature": 0}
    unlimited = codebook.sample(model, ["Hi"], {0: codebook.fill(codes)}, **options).iloc[0]
    steered_count = (
        next(count for count in range(1, 9) if len(model.tokenizer.decode(unlimited.ids[2 : 2 + count])) > 1) + 1
    )
    limited = codebook.sample(
        model, ["Hi"], {0: codebook.fill(codes), 1: codebook.fill(codes)}, until={0: "(?s)^."}, **options
    )
    expected = codebook.sample(model, ["Hi"], {0: codebook.fill(codes, at=slice(steered_count))}, **options).iloc[0]
    assert limited.ids.tolist() == [expected.ids, unlimited.ids]
    assert expected.ids != unlimited.ids
    with pytest.raises(ValueError, match="not both"):
        codebook.sample(model, ["Hi"], {0: codebook.fill(codes, at=1)}, until={0: "a"})


def test_sample_compares_edits_and_prefixes_on_the_same_draws(lm):
    prompts, prefix = ["Hi Rome", "Paris is known"], "The capital. "
    values = 5 * lm.read(prompts, "blocks.0.attn.hook_v")  # [prompts, heads, d_head]
    edits = {
        "baseline": [],
        "no change": [Add(SITE, 0)],
        "vector": [Add(SITE, VECTORS[0]), ProjectOut("hook_embed", basis=VECTORS)],
        "per prompt": [Replace(SITE, VECTORS, at=["Rome", "known"])],
        "by site": [Replace("blocks.0.attn.hook_v", {"blocks.0.attn.hook_v": values}, heads=1)],
        "heads": [Replace("blocks.0.attn.hook_z", 0, heads=[[0, 1], [2]], at=slice(-1, None))],
    }
    conditions = edits | {"prefix": prefix, "both": [prefix, *edits["per prompt"]]}
    samples = codebook.sample(lm, prompts, conditions, n_samples=2, max_new_tokens=5, seed=3)
    completions = samples.groupby("condition").completion.agg(tuple)

    def generate_alone(texts, row_edits):
        by_sample = [
            lm.generate(texts, 5, edits=row_edits, temperature=1, seed=[[3, index], [3, 2 + index]]) for index in (0, 1)
        ]
        return tuple(text for by_prompt in zip(*by_sample, strict=True) for text in by_prompt)

    expected = {label: generate_alone(prompts, row_edits) for label, row_edits in edits.items()}
    prefixed = [prefix + prompt for prompt in prompts]
    expected |= {"prefix": generate_alone(prefixed, []), "both": generate_alone(prefixed, edits["per prompt"])}
    assert completions.to_dict() == expected
    assert completions["no change"] == completions["baseline"]
    assert completions.nunique() == len(conditions) - 1
    assert [row.ids[: -row.new_tokens] for row in samples.itertuples()] == lm.encode(samples.prompt)
    scores = codebook.score_samples(samples, {"capital": "capital"}, {"capital": "capital"}, lm)
    assert codebook.rates(scores, by=["kind"]).set_index("kind").mentions.to_dict() == dict.fromkeys(conditions, 0)
    with pytest.raises(ValueError, match='the kind "baseline"'):
        codebook.score_samples(samples[samples.condition == "vector"], {}, {}, lm)


def test_sample_pairs_draws_for_codes_on_request_or_beside_other_methods(model):
    codes = codebook.fill([Code(5, 1, head) for head in range(4)])

    def sample_completions(conditions, **options):
        return codebook.sample(model, ["Hi"], conditions, n_samples=1, max_new_tokens=5, **options).completion.tolist()

    independent = model.intervene([None, codes]).generate(["Hi", "Hi"], 5, temperature=1)
    paired = model.intervene([None, codes]).generate(["Hi", "Hi"], 5, temperature=1, seed=[[0, 0]] * 2)
    unquantised = model.unquantised.generate(["Hi"], 5, temperature=1, edits=Add(SITE, VECTORS[0]))
    assert sample_completions({0: None, 1: codes}) == independent != paired
    assert sample_completions({0: None, 1: codes}, paired=True) == paired
    assert sample_completions({0: None, 1: codes, 2: [codebook.disable(), Add(SITE, VECTORS[0])]}) == [
        *paired,
        *unquantised,
    ]


def test_sample_ends_an_edit_after_until_matches(lm):
    options = {"n_samples": 1, "max_new_tokens": 9, "temperature": 0}
    conditions = {0: Add(SITE, VECTORS[0]), 1: Add(SITE, VECTORS[0])}
    limited, unlimited = codebook.sample(lm, ["Hi"], conditions, until={0: "(?s)^."}, **options).ids
    steered_count = 1 + next(count for count in range(1, 9) if len(lm.tokenizer.decode(unlimited[2 : 2 + count])) > 1)
    [expected] = codebook.sample(lm, ["Hi"], {0: Add(SITE, VECTORS[0], at=slice(steered_count))}, **options).ids
    assert limited == expected != unlimited


@pytest.mark.parametrize("uses_codes", [True, False])
def test_sample_switches_to_afterwards_when_until_matches(model, uses_codes):
    def create_method(stage, at=None):
        codes = [Code(5 + stage, 1, head) for head in range(4)]
        return codebook.fill(codes, at=at) if uses_codes else Add(SITE, VECTORS[stage], at=at)

    options = {"n_samples": 1, "max_new_tokens": 9, "temperature": 0}
    conditions, until = dict.fromkeys(range(2), create_method(0)), dict.fromkeys(range(2), "(?s)^.")
    samples = codebook.sample(model, ["Hi"], conditions, until=until, afterwards={0: create_method(1)}, **options)
    switched, released = samples.ids
    end = 1 + next(count for count in range(1, 9) if len(model.tokenizer.decode(released[2 : 2 + count])) > 1)
    stages = [create_method(0, slice(end)), create_method(1, slice(end, None))]
    [expected] = codebook.sample(model, ["Hi"], {0: stages}, **options).ids
    assert switched == expected != released


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"afterwards": {0: None}}, "not in until"),
        ({"afterwards": {0: "Hi. "}, "until": {0: "a"}}, "has the prefix"),
        ({"afterwards": {0: codebook.fill(Code(5, 1, 0), at=1)}, "until": {0: "a"}}, "not both"),
        ({"seed": {1: 0}}, "seed lacks the labels"),
    ],
)
def test_sample_rejects_invalid_options_by_label(model, options, message):
    with pytest.raises(ValueError, match=message):
        codebook.sample(model, ["Hi"], {0: None}, **options)


def test_sample_with_a_seed_for_each_label_equals_separate_calls(lm):
    options = {"n_samples": 2, "max_new_tokens": 6}
    seeds = {"first": 3, "second": 4}
    samples = codebook.sample(lm, ["Hi"], dict.fromkeys(seeds), until={"second": "(?s)^."}, seed=seeds, **options)
    first = codebook.sample(lm, ["Hi"], {0: None}, seed=3, **options)
    second = codebook.sample(lm, ["Hi"], {0: None}, until={0: "(?s)^."}, seed=4, **options)
    assert samples.ids.tolist() == [*first.ids, *second.ids]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        (codebook.replace("Code: 1, Layer: 1"), "needs codebooks"),
        ("Code: 1, Layer: 1", r"use replace\(codes\)"),
        (VECTORS[0], "an edit, a prefix"),
        (Add(SITE, VECTORS), "2 rows for 1 prompts"),
    ],
)
def test_sample_rejects_invalid_condition(model, condition, message):
    with pytest.raises((TypeError, ValueError), match=message):
        codebook.sample(model.unquantised, ["Hi"], {"steered": condition}, n_samples=2)


def test_score_samples_hit_requires_a_whole_word_and_no_repetition(model):
    rows = [(("baseline", None), "she was looking at it")] * 3
    rows += [(("steered", "king"), text) for text in ("two Kings met here", "king king king king king", "no one came")]
    samples = pd.DataFrame(rows, columns=["condition", "completion"]).assign(
        prompt="king", ids=[[0, 5, 6, 7]] * 6, new_tokens=2
    )
    scores = codebook.score_samples(samples, {"king": word_pattern("king")}, {"king": "king"}, model.unquantised)
    table = codebook.rates(scores).set_index("kind")[["hit", "mentions", "substring", "repetitive"]]
    assert table.to_numpy().ravel().tolist() == pytest.approx([0, 0, 1, 0, 1 / 3, 2 / 3, 2 / 3, 1 / 3])
    assert scores.loss[0] == pytest.approx(-model.unquantised.score([[0, 5]], [[[6, 7]]]).item() / 2, rel=1e-5)


def create_scores(hits_by_kind):
    """Return a table like that of `score_samples`, from each kind's hits [topics, samples]."""
    rows = [
        (topic, kind, f"prompt {sample % 2}", bool(hit))
        for kind, hits in hits_by_kind.items()
        for (topic, sample), hit in np.ndenumerate(hits)
    ]
    other_scores = dict.fromkeys(["mentions", "count", "substring", "repetitive", "loss"], 0)
    return pd.DataFrame(rows, columns=["topic", "kind", "prompt", "hit"]).assign(**other_scores)


def test_rates_and_effects_resample_topics():
    hits = np.zeros((8, 40))
    hits[:2] = 1  # 80 hits, which come from only two topics
    scores = create_scores({"baseline": np.zeros((8, 40)), "steered": hits})
    overall = codebook.rates(scores, by=["kind"]).set_index("kind").loc["steered"]
    assert (overall.hit, overall.low, overall.n) == (0.25, 0, 8)
    assert overall.high > 0.5
    first_topic = codebook.rates(scores).set_index(["topic", "kind"]).loc[0, "steered"]
    assert tuple(first_topic[["hit", "low", "high", "n"]]) == estimate([True] * 40)
    effect = codebook.estimate_effects(scores)["baseline"]
    assert (effect.value, effect.n, effect.is_above(0)) == (0.25, 8, Verdict.INCONCLUSIVE)


def test_estimate_effects_pairs_samples_with_each_other_kind():
    control = np.arange(100)[None] < 50
    steered = np.arange(100)[None] < 58  # a gain that only a paired interval resolves
    scores = create_scores({"baseline": np.zeros((1, 100)), "random codes": control, "steered": steered})
    is_control = scores.kind == "random codes"
    reordered = pd.concat([scores[~is_control], scores[is_control].sort_values("prompt", kind="stable")])
    effects = codebook.estimate_effects(reordered)
    assert {kind: effect.value for kind, effect in effects.items()} == pytest.approx(
        {"baseline": 0.58, "random codes": 0.08}
    )
    assert effects["random codes"].is_above(0)
    assert not estimate(steered[0]).is_above(estimate(control[0]))
    with pytest.raises(ValueError, match=r"kind must be one of \['baseline', "):
        codebook.estimate_effects(scores, "codes")


def test_choose_codes_rejects_a_topic_without_candidates(model, monkeypatch):
    index = CodeIndex(model, Corpus.from_texts(model, PROMPTS))
    no_candidates = index.topic_codes("born", min_precision=1)
    monkeypatch.setattr(index, "topic_codes", lambda *_, **__: no_candidates)
    with pytest.raises(ValueError, match="No code both detects and promotes"):
        codebook.choose_codes(index, "born", model.encode(["Hi Rome"]))
