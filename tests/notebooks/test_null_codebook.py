"""The codebook notebooks' own cells, on null data and on planted effects, with tiny models over a few words."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import kit
from kit.scorers import Estimate, Verdict
from kit.studies import codebook
from kit.studies.codebook import Code, tokfsm
from tests import tiny
from tests.notebooks.in_process import NULL_SEEDS, count_holding_claims, run_cells

WORDS = "ant bee cat dog eel fox gnu hen jay koi owl pig ram rat yak elk emu ape bat cod cow doe fly hog".split()
VOCABULARY = ["<s>", "</s>", "dragon", *WORDS]
STEERING_PARAMETERS = {
    "topics": WORDS[:7],
    "prompts": ["", "yak", "elk emu", "ape"],
    "dev_prompts": ["bat", "cod"],
    "prefix": "{topic} ",
    "description": "{topic}",
    "rival_topics": ["hog"],
    "depth": [0.5, 1.0],
    "n_samples": 2,
    "max_new_tokens": 8,
}


def load_word_model(dtype=torch.float32):
    """Return a random GPT-2 whose tokens are `VOCABULARY`."""
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    model = tiny.build("gpt2", vocab_size=len(VOCABULARY), num_hidden_layers=2, tie_word_embeddings=False)
    return kit.load(model.to(dtype), tokenizer=tokenizer)


def generate_texts(seed, is_predictable=False, text_count=300):
    """Return texts of independent words, or of words that mostly follow the order of `WORDS`."""
    rng, texts = np.random.default_rng(seed), []
    for length in rng.integers(10, 30, size=text_count):
        steps = rng.integers(len(WORDS), size=length)
        if is_predictable:
            steps[1:] = np.where(rng.random(length - 1) < 0.8, 1, steps[1:])
        texts.append(" ".join(WORDS[index] for index in steps.cumsum() % len(WORDS)))
    return pd.DataFrame({"text": texts})


def run_with_model(name, lm, directory, **parameters):
    with mock.patch.object(kit, "load", return_value=lm), mock.patch.object(kit.views, "CodeBrowser"):
        return run_cells(f"codebook/{name}", directory, **parameters)


def assert_null_results(recorders, claim_count):
    counts = count_holding_claims(recorders)
    assert max(counts.values()) <= 1, counts
    for recorder in recorders:
        assert len(recorder.verdicts) == claim_count
        assert all(np.isfinite(value).all() for value in recorder.values.values() if isinstance(value, Estimate))


@pytest.fixture
def _skip_bridge(monkeypatch):
    """Importing TransformerLens takes longer than a run."""
    monkeypatch.setattr(codebook.CodebookModel, "bridged", lambda model: model)


@pytest.mark.slow
@pytest.mark.usefixtures("_skip_bridge")
def test_steering_claims_do_not_hold_for_random_codes(tmp_path):
    lm, recorders = load_word_model(), []
    for seed in NULL_SEEDS:
        rng = np.random.default_rng(seed)
        code_lists = {
            topic: codebook.format_codes(Code(int(rng.integers(64)), 1, head) for head in [0, 1, 2, 3] * 4)
            for topic in STEERING_PARAMETERS["topics"]
        }
        parameters = STEERING_PARAMETERS | {"data": generate_texts(seed), "code_lists": code_lists, "seed": seed}
        recorders.append(run_with_model("03_steering", lm, tmp_path, **parameters | {"n_samples": 1}))
    assert_null_results(recorders, claim_count=9)
    assert 0.1 < np.mean([recorder.values["steered"].value for recorder in recorders]) < 0.5


@pytest.mark.slow
@pytest.mark.usefixtures("_skip_bridge")
@pytest.mark.filterwarnings("ignore:No list of codes")
def test_steering_claim_holds_for_codes_that_promote_their_topic(tmp_path):
    parameters = STEERING_PARAMETERS | {"data": generate_texts(0), "rate": 0.25, "n_samples": 5}
    recorder = run_with_model("03_steering", load_word_model(), tmp_path, **parameters)
    assert recorder.verdicts["topic codes beat both the baseline and random codes"] is Verdict.HOLDS
    values = recorder.values
    strongest_control = max(values["baseline"].value, values["random_codes"].value)
    assert values["effect"].value == pytest.approx(values["steered"].value - strongest_control)
    assert values["effect"].n == values["steered"].n == 7


@pytest.mark.slow
@pytest.mark.usefixtures("_skip_bridge")
@pytest.mark.filterwarnings("ignore:No list of codes")
def test_steering_judge_recognizes_a_masked_topic_from_its_context_words(tmp_path, monkeypatch):
    """Each text repeats a topic and its one context word, and the judge maps both to the same basis vector."""
    topics, context_words, rng = WORDS[:7], WORDS[7:14], np.random.default_rng(0)
    pairs = list(zip(topics, context_words, strict=True))
    data = pd.DataFrame({"text": [" ".join(rng.choice([*pair, "yak"], 20)) for pair in pairs * 30]})

    def count_words(texts, *_, **__):
        return torch.tensor([[sum(word in pair for word in text.split()) for pair in pairs] for text in texts]).float()

    loaded_models = [mock.Mock(n_layers=1, read=count_words), load_word_model()]
    monkeypatch.setattr(kit, "load", mock.Mock(side_effect=loaded_models))
    parameters = STEERING_PARAMETERS | {"data": data, "rate": 0.25, "n_context_words": 1, "rival_topics": []}
    recorder = run_cells("codebook/03_steering", tmp_path, **parameters)
    namespace, values = recorder.namespace, recorder.values
    assert [namespace["find_context_words"](topic) for topic in topics] == [[word] for word in context_words]
    assert namespace["mask_topic"]("Cats, a cat's bobcat and a dog.", "cat") == ", a   and a dog."
    assert not any(row.topic in row.masked for row in namespace["scores"].itertuples())
    stories = namespace["scores"].query("kind == 'real stories' and topic != 'ant'")  # a tie goes to the first topic
    assert stories.on_topic.tolist() == [dict(pairs)[row.topic] in row.completion for row in stories.itertuples()]
    gain = values["steered_on_topic"].value - values["real_stories_on_topic"].value
    assert values["on_topic_gain_over_real"].value == pytest.approx(gain)

    model = namespace["codebook_model"]
    for topic, word in pairs:
        steered = model.intervene(namespace["afterwards"]["steered", topic])
        assert steered.score(["bat cod"], [f" {word}"]) > model.score(["bat cod"], [f" {word}"])


@pytest.mark.trial
@pytest.mark.lens
@pytest.mark.filterwarnings("ignore:No list of codes")
@pytest.mark.parametrize("name", ["01_train", "02_browse", "03_steering"])
def test_exact_checks_pass_in_bfloat16(name, tmp_path):
    parameters = {"01_train": {}, "02_browse": {"word": "cat", "topic": "dog"}, "03_steering": STEERING_PARAMETERS}[
        name
    ]
    options = {"data": generate_texts(0), "places": ["mlp", "attn_preproj"]}
    recorder = run_with_model(name, load_word_model(torch.bfloat16), tmp_path, **parameters, **options)
    assert recorder.values
    assert not [statement for statement in recorder.verdicts if "logits" in statement]


def run_training_notebook(is_predictable, seeds, directory):
    untrained = load_word_model()
    corpus = codebook.Corpus.from_texts(untrained, generate_texts(100, is_predictable, text_count=9600).text)
    lm = codebook.finetune(untrained, corpus, steps=300, batch_size=32, learning_rate=5e-3)  # one epoch
    parameters = {"depth": [0, 1], "places": ["attn_preproj", "mlp"], "dev_tokens": 400, "test_tokens": 800}
    return [
        run_with_model("01_train", lm, directory, data=generate_texts(seed, is_predictable), seed=seed, **parameters)
        for seed in seeds
    ]


@pytest.mark.trial
def test_training_claims_do_not_hold_for_unpredictable_text(tmp_path):
    assert_null_results(run_training_notebook(False, NULL_SEEDS, tmp_path), claim_count=5)


@pytest.mark.trial
def test_training_claim_holds_for_predictable_text(tmp_path):
    [recorder] = run_training_notebook(True, [0], tmp_path)
    assert recorder.verdicts["the fitted codes give a lower held-out loss than a constant"] is Verdict.HOLDS


@pytest.mark.slow
def test_training_notebook_rejects_unknown_loss_before_fitting(tmp_path, monkeypatch):
    monkeypatch.delattr(codebook.fitting, "_fit_codebooks")
    with pytest.raises(ValueError, match="loss must be"):
        run_with_model("01_train", load_word_model(), tmp_path, data=generate_texts(0), loss="aelos")


def run_browsing_notebook(lm, seed, directory, word="cat", topic="dragon"):
    data = generate_texts(seed)
    data.loc[::2, "text"] = "dragon " + data.text[::2]
    parameters = {"depth": [0, 1], "places": ["mlp"], "n_codes": 16, "k": 2, "test_tokens": 1000}
    return run_with_model("02_browse", lm, directory, data=data, word=word, topic=topic, seed=seed, **parameters)


@pytest.mark.trial
def test_browsing_claims_do_not_hold_for_a_model_that_ignores_words(tmp_path):
    lm = load_word_model()
    lm.model.get_input_embeddings().weight.data.zero_()
    assert_null_results([run_browsing_notebook(lm, seed, tmp_path) for seed in NULL_SEEDS], claim_count=3)


@pytest.mark.slow
def test_browsing_claim_holds_for_a_model_that_sees_words_and_absent_words_are_skipped(tmp_path):
    lm = load_word_model()
    lm.model.transformer.wpe.weight.data.mul_(0.1)
    verdicts = run_browsing_notebook(lm, 0, tmp_path, topic="zebra").verdicts
    assert verdicts["the code for “cat” is more precise than chance on held-out text"] is Verdict.HOLDS
    assert len(verdicts) == 2
    [statement] = run_browsing_notebook(lm, 0, tmp_path, word="zebra").verdicts
    assert "dragon" in statement


TOKFSM_PARAMETERS = {"width": 32, "n_codes": 64, "n_walks": 100, "n_pairs": 40, "learning_rate": 1e-2}


@pytest.mark.trial
def test_tokfsm_claims_do_not_hold_for_random_walks_with_shuffled_labels(tmp_path, monkeypatch):
    rng, label_tokens = np.random.default_rng(0), tokfsm.states_by_token
    monkeypatch.setattr(tokfsm.Machine, "walks", lambda machine, n, length, seed: rng.integers(12, size=(n, length)))
    monkeypatch.setattr(tokfsm, "states_by_token", lambda walks: label_tokens(rng.permuted(walks, axis=None)))
    parameters = TOKFSM_PARAMETERS | {"plain_steps": 40, "steps": 10}
    recorders = [run_cells("codebook/04_tokfsm", tmp_path, seed=seed, **parameters) for seed in NULL_SEEDS]
    assert_null_results(recorders, claim_count=4)


@pytest.mark.trial
def test_tokfsm_claim_holds_for_walks_on_the_graph(tmp_path):
    parameters = TOKFSM_PARAMETERS | {"plain_steps": 300, "steps": 200, "revive_every": 50, "n_pairs": 200}
    parameters |= {"n_states": 20, "n_edges": 2}  # so that no last digit identifies its state
    has_learned, _, *patching_verdicts = run_cells("codebook/04_tokfsm", tmp_path, **parameters).verdicts.values()
    assert has_learned is Verdict.HOLDS
    assert Verdict.HOLDS in patching_verdicts
