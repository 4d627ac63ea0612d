import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import null_space
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, KFold

from kit.hooks import NextToken, RowError
from kit.probes import LEACE, Head, behaviour
from kit.studies import contrastive
from kit.studies.contrastive import spans
from kit.studies.contrastive.concepts import evaluate_eraser, evaluate_probe, has_full_overlap
from kit.views import Highlights
from tests import tiny

TEXT = "Ada,  who's (very) able, paid 1,200."


def replace_phrases(text, phrases, substitute):
    return spans.replace_spans(text, spans.find_phrase_spans(text, phrases), substitute)


def list_words(text):
    return [text[start:end] for start, end in spans.find_word_spans(text)]


def test_replace_spans_preserves_punctuation():
    assert list_words(TEXT) == ["Ada", "who's", "very", "able", "paid", "1,200"]
    assert (
        replace_phrases("She said: he's the hero, Mr. Li.", spans.GENDERED_WORDS, "_") == "_ said: _'s the hero, _. Li."
    )
    assert replace_phrases("New  York is not new.", ["new york"], "_") == "_  _ is not new."
    assert replace_phrases("Ann Lee saw him, and him.", ["Ann", "Lee", "him"], "") == "saw, and."
    assert spans.find_scrubbed_spans("Dr.  Ann Lee says\nshe is.", "Dr. _ _ says _ is.") == [(5, 8), (9, 12), (18, 21)]


@pytest.mark.parametrize("text", [
    "كَتَبَ الوَلَدُ دَرْسًا", "שָׁלוֹם עוֹלָם צה״ל", "น้ำ เย็น ที่นี่ สวัสดีครับ", "नमस्ते दुनिया", "می\u200cروم خانه",
    "Vie\u0323\u0302t Nam", "오늘 날씨가 좋다", "ខ្ញុំ ស្រឡាញ់", "m² ½ snake_case well-known 3.5",
])  # fmt: skip
def test_find_word_spans_keeps_combining_marks_in_words(text):
    assert list_words(text) == text.split()


@pytest.mark.parametrize(("text", "expected"), [
    ("她用GPU训练了3天。", "她 用 GPU 训 练 了 3 天"),
    ("時々コーヒーをちょっと飲む", "時々 コーヒー を ちょっ と 飲 む"),
    ("เขาไม่ชอบกินข้าวที่นี่", "เขา ไม่ ช อ บ กิ น ข้า ว ที่ นี่"),
])  # fmt: skip
def test_highlights_segments_scripts_without_spaces(text, expected):
    ranking = contrastive.highlights(tiny.classifier(), [text], max_words=1)
    assert ranking.drop_duplicates("start").sort_values("start").text.tolist() == expected.split()


@pytest.mark.parametrize(("text", "phrase", "expected"), [
    ("她说她是医生", "医生", "她说她是__"),
    ("我和Ann去", "ann", "我和_去"),
    ("cafe\u0301 cafe", "cafe", "cafe\u0301 _"),
    ("Jose\u0301 José", "José", "_ _"),
    ("किताब ताब", "ताब", "किताब _"),
    ("เขาไม่ชอบกินข้าวที่นี่", "ไม่", "เขา_ชอบกินข้าวที่นี่"),
])  # fmt: skip
def test_find_phrase_spans_respects_word_boundaries_in_any_script(text, phrase, expected):
    assert replace_phrases(text, [phrase], "_") == expected


@pytest.mark.parametrize(("replacement", "message"), [
    (["weak"], "must be a string, a dict"), (0, "must be a string, a dict"), (b"weak", "must be a string, a dict"),
    ({}, "covers no word"), ({"absent": "x"}, "covers no word"), (len, "got 3 for 'Ada'"),
    ({"very able": "weak"}, "single words"), ({True: "no"}, "single words"), ({"able": 1}, "single words"),
])  # fmt: skip
def test_highlights_rejects_invalid_replacement(replacement, message):
    with pytest.raises(ValueError, match=message):
        contrastive.highlights(BagOfWordsClassifier(), [TEXT], replacement=replacement)


@pytest.mark.parametrize(("parameter", "value"), [("words", [""]), ("words", "she"), ("names", ["Ann", None])])
def test_factor_rejects_blank_or_non_string_phrases(parameter, value):
    with pytest.raises(ValueError, match=f"{parameter} must be a list of non-blank strings"):
        contrastive.factor(contrastive.load_task("nli"), "test", **{parameter: value})


@given(st.text("ab é,.\n(", max_size=30), st.randoms())
def test_replace_spans_changes_only_selected_words(text, rng):
    ranges = spans.find_word_spans(text)
    selected = [word_range for word_range in ranges if rng.random() < 0.5]
    for substitute in ("X", ""):
        result = spans.replace_spans(text, selected, substitute)
        expected = [substitute if (start, end) in selected else text[start:end] for start, end in ranges]
        assert list_words(result) == [word for word in expected if word]
        assert re.findall("[,.(]", result) == re.findall("[,.(]", text)


@pytest.mark.parametrize(("example", "options", "variant"), [
    (TEXT, {}, "Ada,  <mask> (<mask>) able, paid 1,200."),
    (("Ada is able.", TEXT), {"replacement": "x"}, ("Ada is able.", "Ada,  x (x) able, paid 1,200.")),
    (TEXT, {"removal": "delete"}, "Ada,  () able, paid 1,200."),
])  # fmt: skip
def test_highlights_matches_one_forward_pass_per_span(example, options, variant):
    classifier = tiny.classifier()
    ranking = contrastive.highlights(classifier, [example], **options)
    assert len(ranking) == 2 * (6 + 5)
    p, q = (classifier.logits([text])[0].double().softmax(0).numpy() for text in (example, variant))
    for foil, rows in ranking.groupby("foil"):
        fact_index, foil_index = int(p.argmax()), classifier.labels.index(foil)
        [row] = rows[rows.text == "who's (very"].itertuples()
        assert row.fact == classifier.labels[fact_index]
        pair = [fact_index, foil_index]
        expected_delta = p[fact_index] / p[pair].sum() - q[fact_index] / q[pair].sum()
        assert (row.delta, row.drop) == pytest.approx((expected_delta, p[fact_index] - q[fact_index]), abs=1e-5)
        assert rows.delta.is_monotonic_decreasing


def test_highlights_uses_one_forward_pass_for_all_foils(monkeypatch):
    classifier, calls = tiny.classifier(labels=list("abcdefgh")), []
    forward = classifier.head.forward  # a hook would turn padding off
    monkeypatch.setattr(classifier.head, "forward", lambda h: calls.append(len(h)) or forward(h))
    assert contrastive.highlights(classifier, [TEXT]).foil.nunique() == 7
    assert calls == [1 + 11]


def test_highlights_deletes_words_without_mask_token(lm):
    classifier = NextToken(lm, [" Paris", " Rome"])
    [row] = contrastive.highlights(classifier, ["The capital is"], max_words=1).query("text == 'capital'").itertuples()
    before, after = lm.score(["The capital is", "The is"], [row.fact, row.foil])
    assert row.margin == pytest.approx(float(before[0] - before[1] - after[0] + after[1]), abs=1e-4)
    with pytest.raises(ValueError, match="no mask token"):
        contrastive.highlights(classifier, ["The capital is"], removal="mask")


def test_highlights_rejects_invalid_foil_and_empty_text():
    classifier = tiny.classifier()
    fact = classifier.labels[classifier.logits([TEXT]).argmax()]
    for texts, foil, message in (
        ([TEXT], fact, "are both"),
        ([TEXT], "perhaps", "Unknown label"),
        ([TEXT, ""], None, "Row 1: the input has an empty text"),
    ):
        with pytest.raises(ValueError, match=message):
            contrastive.highlights(classifier, texts, foil=foil)


class BagOfWordsClassifier:
    """A classifier whose logits are additive over words, so that the best removal is known."""

    labels, tokenizer = ("fact", "near", "far"), tiny.encoder_tokenizer()
    weight, bias = np.array([[0, 0, 0, 0, 0], [-3, -2, 0, 0, 0], [0, 0, -9, -8, 0.0]]), np.zeros(3)

    def represent(self, texts):
        return np.array([[word in text.split() for word in "abcde"] for text in texts], float)


def test_faithfulness_removes_top_words_per_foil():
    [row] = contrastive.faithfulness(BagOfWordsClassifier(), ["a b c d e"]).to_dict("records")
    assert (row["contrastive"], row["non-contrastive"]) == ((5 + 17) / 2, 5 / 2)
    ranking = contrastive.highlights(BagOfWordsClassifier(), ["a b c d e"])
    assert contrastive.faithfulness(BagOfWordsClassifier(), ["a b c d e"], ranking=ranking).to_dict("records") == [row]
    ranking = contrastive.highlights(BagOfWordsClassifier(), ["a <b> c"], foil="far")
    view = Highlights([contrastive.pieces("a <b> c", ranking)], labels=["<i>"])
    assert repr(view) == "<i>: a <b> [c]"
    assert "&lt;i&gt;" in view._repr_html_()


def test_pieces_keeps_size_of_scores():
    ranking = contrastive.highlights(BagOfWordsClassifier(), ["a b"], fact="fact", foil="near")
    assert [weight for _, weight in contrastive.pieces("a b", ranking, "margin")] == [0, 3, 0, 2, 0]


def test_highlights_keeps_fixed_contrast_whatever_is_predicted():
    classifier, texts = BagOfWordsClassifier(), ["a c e", "b d"]
    ranking = contrastive.highlights(classifier, texts, fact="far", foil="near", max_words=1)
    assert ranking[["fact", "foil", "predicted"]].drop_duplicates().to_numpy().tolist() == [["far", "near", "fact"]]
    assert list(zip(ranking.text, ranking.margin, strict=True)) == [("a", 3), ("e", 0), ("c", -9), ("b", 2), ("d", -8)]
    assert ranking.delta[0] == pytest.approx(1 / (1 + np.exp(6)) - 1 / (1 + np.exp(9)))
    assert ranking["drop"][2] == pytest.approx(np.exp(-9) / (1 + np.exp(-3) + np.exp(-9)) - 1 / (2 + np.exp(-3)))
    reverse = contrastive.highlights(classifier, texts, fact="near", foil="far", max_words=1)
    np.testing.assert_allclose(reverse.set_index("text").delta[ranking.text], -ranking.delta)
    assert set(contrastive.highlights(classifier, texts, fact="far").foil) == {"fact", "near"}
    [row] = contrastive.faithfulness(classifier, ["a b c d e"], fact="far", foil="near").to_dict("records")
    assert row["contrastive"] == 3 + 2
    with pytest.raises(RowError, match=r"Row 0: .* set fact"):
        contrastive.highlights(classifier, texts, foil="fact")


@given(st.lists(st.floats(-200, 200), min_size=2, max_size=2))
def test_behaviour_is_antisymmetric_and_keeps_sign_when_saturated(margins):
    before, after = ([[margin, 0]] for margin in margins)
    delta, reverse = behaviour(before, after, 0)[0][0, 1], behaviour(before, after, [1])[0][0, 0]
    assert delta == pytest.approx(-reverse, rel=1e-9, abs=1e-300 if margins[0] else 1e-15)
    if abs(margins[0] - margins[1]) > 1e-6:
        assert np.sign(delta) == np.sign(margins[0] - margins[1])


def test_rank_foils_with_fixed_fact_uses_all_examples():
    head, before = Head(np.eye(3), np.zeros(3), list("abc")), np.array([[2, 0, 0], [0, 4, 0]])
    ranking = contrastive.rank_foils(head, before, np.zeros((2, 3)), fact="a")
    assert ranking[["fact", "foil", "n", "margin"]].to_numpy().tolist() == [["a", "c", 2, 1], ["a", "b", 2, -1]]


def test_highlights_scores_whole_continuations(lm):
    options, text = [" Oslo or Bergen", " Rome"], "The capital of the old country is"
    before, after = lm.score([text, "The town of the old country is"], options)
    expected = float(before[0] - before[1] - after[0] + after[1])
    settings = {"fact": options[0], "foil": options[1], "replacement": {"capital": "town"}}
    for model in (lm, contrastive.Continuations(lm, [*options, " Anna"])):
        assert contrastive.highlights(model, [text], **settings).margin.tolist() == pytest.approx([expected], abs=1e-4)
        assert contrastive.faithfulness(model, [text], **settings).contrastive[0] == pytest.approx(expected, abs=1e-4)
    for call, message in (
        (lambda: contrastive.highlights(lm, [text], foil=" Rome"), "needs two continuations"),
        (lambda: contrastive.Continuations(lm, [" Rome", " Rome"]), "two or more different"),
        (lambda: NextToken(lm, options), "use kit.studies.contrastive.Continuations"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="no final layer"):
        contrastive.head_of(contrastive.Continuations(lm, options))


def test_continuations_compute_their_prompt_once(lm, monkeypatch):
    text, options = " ".join(["The old country"] * 5), [" Oslo", " Bergen", " Tromso"]
    model, token_counts = contrastive.Continuations(lm, options), []
    expected = lm.score([text], options)
    embedding = lm.model.get_input_embeddings()
    forward = embedding.forward
    monkeypatch.setattr(embedding, "forward", lambda ids: token_counts.append(ids.numel()) or forward(ids))
    tiny.assert_close(model.logits([text]), expected)
    assert 0 < sum(token_counts) < 2 * len(lm.encode(text)[0])


@pytest.mark.parametrize(("options", "expected"), [
    ({"replacement": {"he": "she", "said": "is", "his": "her", "it's": "", "HIS": "its"}}, "She is SHE, her, Her, its"),
    ({"replacement": {"He": "Ann"}, "removal": "mask"}, "Ann <mask> <mask>, <mask>, <mask>, <mask> <mask>"),
    ({"replacement": str.swapcase}, "hE SAID he, HIS, hIS, his IT’S"),
])  # fmt: skip
def test_without_applies_replacement_by_word(options, expected):
    text = "He said HE, his, His, HIS it’s"
    assert contrastive.without(BagOfWordsClassifier(), [text], [spans.find_word_spans(text)], **options) == [expected]


def test_word_without_replacement_is_skipped_by_rankings_and_rejected_by_without():
    classifier, texts, replacement = BagOfWordsClassifier(), ["e", "a b e c"], {"a": "d", "b": "", "c": "x"}
    ranking = contrastive.highlights(classifier, texts, foil="far", replacement=replacement)
    assert ranking.set_index("text")[["example", "replacement", "margin"]].T.to_dict("list") == {
        "c": [1, "x", 9], "b": [1, "", 0], "a": [1, "d", -8], "a b": [1, "d", -8],
    }  # fmt: skip
    table = contrastive.faithfulness(classifier, texts, foil="far", replacement=replacement)
    assert table.contrastive.to_dict() == {1: 9}
    with pytest.raises(ValueError, match="no entry for 'e'"):
        contrastive.without(classifier, ["a e"], [[(2, 3)]], replacement=replacement)


def test_faithfulness_calls_replacement_once_per_word():
    words = []
    contrastive.faithfulness(
        BagOfWordsClassifier(), ["a b c", "c a d"], replacement=lambda word: words.append(word) or "x"
    )
    assert words == list("abcd")


def test_examples_are_indexed_by_position():
    classifier = BagOfWordsClassifier()
    texts = pd.Series(["a b c", "unused", "e d c b", "c e a"]).iloc[[3, 0, 2]]
    for function in (contrastive.highlights, contrastive.faithfulness):
        expected = function(classifier, list(texts))
        for examples in (texts, tuple(texts), iter(texts), texts.to_numpy()):
            pd.testing.assert_frame_equal(function(classifier, examples), expected)
    ranking = contrastive.highlights(classifier, texts)
    for rows in (ranking, ranking.query("example == 0")):
        with pytest.raises(ValueError, match="spans of another text"):
            contrastive.pieces(texts[0], rows)


def test_pair_effects_aligns_reordered_matrix():
    matrix = pd.DataFrame(np.arange(9.0).reshape(3, 3) ** 2, list("abc"), list("abc"))
    assert contrastive.pair_effects(matrix[::-1]).to_dict() == {"b / c": 37, "a / c": 20, "a / b": 5}


def test_rankings_give_nan_and_zero_count_for_unpredicted_class():
    head, h = Head(np.eye(3), [0, 0, -99], list("abc")), np.random.default_rng(0).normal(size=(30, 3))
    for ranking, value in (
        (contrastive.rank_foils(head, h, h / 2), "delta"),
        (contrastive.rank_power(head, h), "divergence"),
    ):
        assert ranking[value].isna().tolist() == [False] * 4 + [True] * 2
        assert ranking.n.tolist()[-2:] == [0, 0]
        assert contrastive.extremes(ranking, value).loc["c"].drop("n").isna().all()
    matrix = contrastive.foil_matrix(head, h, h / 2)
    assert matrix.loc["a", "b"] == pytest.approx(
        contrastive.rank_foils(head, h, h / 2).set_index(["fact", "foil"]).delta["a", "b"]
    )
    assert contrastive.pair_effects(matrix).isna().to_dict() == {"a / b": False, "a / c": True, "b / c": True}


def test_rank_foils_resamples_whole_groups():
    head, h = Head(np.eye(2), [9, 0], list("ab")), np.random.default_rng(0).normal(size=(10, 2))
    repeated = h.repeat(5, axis=0)
    ranking = contrastive.rank_foils(head, repeated, 0 * repeated, groups=np.arange(10).repeat(5))
    pd.testing.assert_frame_equal(ranking, contrastive.rank_foils(head, h, 0 * h))


def test_pair_effects_estimates_match_foil_matrix():
    rng, head = np.random.default_rng(0), Head(np.eye(4), [0, 0, 0, -99], list("abcd"))
    h = rng.normal(size=(60, 4))
    after, draws = h * [0, 0, 1, 1], h + 0.3 * rng.normal(size=(3, 60, 4))
    expected, *by_draw = (100 * contrastive.pair_effects(contrastive.foil_matrix(head, h, x)) for x in (after, *draws))
    control = pd.concat(by_draw, axis=1).max(axis=1)
    effects = contrastive.PairEffects(head, h, {"erased": after, "control": draws})
    first, second = expected.index[:2]

    table = effects.tabulate("erased", 1)
    assert table[["pair", "intervention"]].to_numpy().tolist() == [[first, "erased"], [first, "control"]]
    assert table.value.tolist() == pytest.approx([expected[first], control[first]])
    assert (table.low < table.value).all()
    assert np.isnan(effects.estimate_mean("erased", ["a / d"]).value)
    assert effects.estimate_largest(["erased"], exclude=[first]).value == pytest.approx(expected[second])
    lead = effects.estimate_lead("erased", ["control"], ratio=2)
    assert lead.value == pytest.approx(expected[first] - 2 * control.max())
    assert effects.estimate_lead("erased", ["control"], [second]).value == pytest.approx(
        expected[second] - expected[first]
    )


def test_pair_effects_lead_needs_positive_effect():
    head, h = Head(np.eye(2), [0, 0], list("ab")), np.tile(np.eye(2), (10, 1))
    effects = contrastive.PairEffects(head, h, {"erased": 2 * h, "control": 3 * h})
    assert effects.estimate_lead("erased", ["control"]).is_above(0) == "fails"


def test_evaluate_eraser_identifies_contrast_that_uses_concept():
    rng, h, concept = np.random.default_rng(0), {}, {}
    for split in ("train", "dev", "test"):
        concept[split] = rng.integers(2, size=2000)
        h[split] = rng.normal(size=(2000, 200))
        h[split][:, 0] = 2 * concept[split] - 1 + 0.1 * h[split][:, 0]
    head = Head(np.pad([[2, 9, 0], [-2, 9, 0], [0, -9, 2], [0, -9, -2]], [(0, 0), (0, 197)]), np.zeros(4), list("abcd"))
    erasure = evaluate_eraser(head, h, concept, 0, LEACE(), seed_count=2)
    control = evaluate_eraser(head, h, concept, 0, LEACE(shuffle=True), seed_count=2)
    assert erasure.pairs.index[0] == "a / b"
    assert erasure.pairs.iloc[0, 0] > 0.4 > 0.05 > control.pairs.abs().max().max()
    assert control.probe.value > 0.95
    assert erasure.probe.value == pytest.approx(contrastive.majority(concept).value, abs=0.1)


def generate_concept_data(width, sizes):
    """Return a head, representations whose variance decays with the dimension, and a concept that shifts them all."""
    rng, scales = np.random.default_rng(0), 1 / np.arange(1, width + 1)
    concept = {split: np.arange(size) % 2 for split, size in zip(("train", "dev", "test"), sizes, strict=True)}
    h = {split: (rng.normal(size=(len(y), width)) + y[:, None]) * scales for split, y in concept.items()}
    return Head(rng.normal(size=(2, width)), np.zeros(2), ["a", "b"]), h, concept


def test_erasures_remove_sampling_error_that_untruncated_leace_leaves():
    head, h, concept = generate_concept_data(120, (1000, 1500, 10_000))
    results = contrastive.erasures(head, h, concept, control_seeds=1, max_iterations=1)
    assert results["LEACE, untruncated"].probe.value > 0.58
    assert results["LEACE"].probe.value == pytest.approx(0.5, abs=0.03)
    np.testing.assert_allclose(results["LEACE"].pairs, results["LEACE, untruncated"].pairs, atol=1e-10)
    for method in ("LEACE", "LEACE, shuffled labels", "random, LEACE's rank"):
        assert results[method].summary()["rank"] == 120 - 2 - 1000 // 500
        assert method == "LEACE" or results[method].probe.value > 0.95


def test_erasures_remove_concept_that_untruncated_leace_writes_into_inactive_unit():
    head, h, concept = generate_concept_data(20, (1000, 200, 10_000))
    for values in h.values():
        values[:, -1] = 0
    h["train"][0, -1] = 0.01  # the class means of this unit differ only in train
    results = contrastive.erasures(head, h, concept, control_seeds=1, max_iterations=1)
    assert results["LEACE, untruncated"].probe.value > 0.95
    assert results["LEACE"].probe.value == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(("component_count", "expected_rank"), [(0, 10), (3, 7), (9, 1), (1000, 1)])
def test_erasures_keep_logits_and_largest_components(component_count, expected_rank):
    head, h, concept = generate_concept_data(12, (200, 20, 20))
    results = contrastive.erasures(head, h, concept, component_count=component_count, control_seeds=1, max_iterations=1)
    [truncated], [untruncated] = results["LEACE"].erasers, results["LEACE, untruncated"].erasers
    actual, reference = truncated.transform(h["train"]), untruncated.transform(h["train"])
    assert truncated.rank_ == expected_rank
    np.testing.assert_allclose(head.logits(actual), head.logits(reference), atol=1e-10)
    np.testing.assert_allclose(truncated.transform(actual), actual, atol=1e-10)
    unread = (reference - reference.mean(0)) @ null_space(np.r_[head.weight, untruncated.readers_])
    minimal_error = np.square(np.linalg.svdvals(unread)[component_count:]).sum()
    assert np.square(actual - reference).sum() == pytest.approx(minimal_error)


def test_evaluate_probe_ignores_noise_and_detects_low_variance_direction():
    rng = np.random.default_rng(0)
    concept = {split: rng.random(300) < 0.15 for split in ("dev", "test")}
    h = {split: rng.normal(size=(300, 200)) for split in concept}
    assert evaluate_probe(h, concept).mean() == pytest.approx(contrastive.majority(concept).value, abs=0.01)
    h_low_variance = {split: np.c_[h[split][:, :5], 0.03 * concept[split]] for split in concept}
    assert evaluate_probe(h_low_variance, concept).all()


@pytest.mark.parametrize("value_count", [2, 3])
def test_evaluate_probe_matches_grid_search(value_count):
    rng = np.random.default_rng(0)
    concept = {split: rng.integers(value_count, size=100) for split in ("dev", "test")}
    h = {split: rng.normal(size=(100, 30)) + 0.2 * concept[split][:, None] for split in concept}
    scale = np.std(h["dev"] - h["dev"].mean(0))
    search = GridSearchCV(
        RidgeClassifier(), {"alpha": np.logspace(7, -8, 16)}, cv=KFold(5, shuffle=True, random_state=0)
    )
    expected = search.fit(h["dev"] / scale, concept["dev"]).predict(h["test"] / scale) == concept["test"]
    np.testing.assert_array_equal(evaluate_probe(h, concept), expected)


def test_has_full_overlap_compares_content_words():
    assert has_full_overlap("Rain, wind and Ann's dog came.", "The rain came, didn't it?")
    assert has_full_overlap("Rain, wind and Ann's dog came.", "Ann came.")
    assert not has_full_overlap("A dog came.", "A cat came.")
    assert not has_full_overlap("It is a dog.", "It is.")
