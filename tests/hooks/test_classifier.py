"""Classifiers against unbatched transformers and plain hooks."""

import pytest
import torch
import transformers
from transformers import AutoModel

import kit
from kit.hooks import Add, NextToken, Span
from tests import tiny
from tests.tiny import NAMES, PROMPTS, assert_close

HEAD_PATHS = {
    "roberta": "classifier.out_proj",
    "bart": "classification_head.out_proj",
    "gpt2": "score",
    "llama": "score",
}
TYPES_WITH_SITES = [model_type for model_type in tiny.CLASSIFIERS if model_type != "bart"]


@torch.no_grad()
def compute_plain_logits(classifier, texts):
    rows = [[text] if isinstance(text, str) else text for text in texts]
    return torch.cat([classifier.model(**classifier.tokenizer(*row, return_tensors="pt")).logits for row in rows])


@pytest.mark.parametrize("model_type", tiny.CLASSIFIERS)
def test_classifier_logits_equal_unbatched_transformers(model_type):
    classifier = tiny.classifier(model_type)
    texts = [*PROMPTS, *zip(PROMPTS, PROMPTS[::-1], strict=True), "An </s> inside"]
    pad_token_id = classifier.model.config.pad_token_id
    hooks = tiny.list_hooks(classifier.model)
    assert classifier.head_name == HEAD_PATHS.get(model_type, "classifier")
    assert_close(classifier.logits(texts), compute_plain_logits(classifier, texts))
    assert (classifier.model.config.pad_token_id, tiny.list_hooks(classifier.model)) == (pad_token_id, hooks)


def test_classifier_head_is_not_an_inner_layer_of_equal_width():
    assert tiny.classifier("roberta", labels=[str(i) for i in range(32)]).head_name == "classifier.out_proj"


@pytest.mark.parametrize("model_type", ["bert", "roberta", "bart", "gpt2"])
def test_represent_accepts_exactly_the_context_length(model_type):
    classifier = tiny.classifier(model_type)
    max_length = classifier.context_length - len(classifier.tokenizer.encode(""))
    assert classifier.represent(["#" * max_length]).shape == (1, 32)
    with pytest.raises(ValueError, match=r"Row 1: the input '###.*past the model's context length"):
        classifier.represent(["Hi", "#" * (max_length + 1)])


def test_classifier_rejects_invalid_heads_and_texts():
    with pytest.raises(ValueError, match="a regression head"):
        tiny.classifier(labels=["score"])
    with pytest.raises(ValueError, match="a multi-label head"):
        tiny.classifier(problem_type="multi_label_classification")
    for texts in (["Hi", " "], ["Hi", ("Hi", "")]):
        with pytest.raises(ValueError, match="Row 1: the input has an empty text"):
            tiny.classifier().represent(texts)
    with pytest.raises(AttributeError, match="needs a causal language model"):
        tiny.classifier().generate("Hi")


def test_load_zeroes_the_head_only_for_new_labels(tmp_path):
    saved = tiny.classifier("distilbert")
    saved.model.save_pretrained(tmp_path / "with_head")
    AutoModel.from_pretrained(tmp_path / "with_head").save_pretrained(tmp_path / "headless")
    for directory in ("with_head", "headless"):
        saved.tokenizer.save_pretrained(tmp_path / directory)
    reloaded = kit.load(tmp_path / "with_head", labels=["no", "maybe", "yes"])
    assert reloaded.labels == saved.labels
    assert_close(reloaded.logits(PROMPTS), saved.logits(PROMPTS))
    for directory, labels in (("with_head", list("abc")), ("with_head", list("ab")), ("headless", list("ab"))):
        first, second = (kit.load(tmp_path / directory, labels=labels) for _ in range(2))
        assert (first.labels, bool(first.weight.any())) == (labels, False)
        assert first.fingerprint() == second.fingerprint()
    with pytest.raises(ValueError, match="no classification head"):
        kit.load(tmp_path / "headless")


def test_next_token_logits_match_scores(lm):
    tokens = [" Paris", " Rome", " Anna"]
    assert_close(NextToken(lm, tokens).logits(PROMPTS).log_softmax(1), lm.score(PROMPTS, tokens).log_softmax(1))
    with pytest.raises(ValueError, match=r"' Oslo' is \d tokens"):
        NextToken(lm, [" Paris", " Oslo"])
    with pytest.raises(ValueError, match="caps its logits"):
        NextToken(tiny.load("gemma2"), tokens)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FacebookAI/roberta-large-mnli", "facebook/bart-large-mnli"])
def test_classifier_matches_real_nli_checkpoints(name):
    classifier = kit.load(name)
    pairs = [("A dog runs in the park.", "An animal is moving."), ("The shop is shut all day.", "The shop is open.")]
    logits = classifier.logits(pairs)
    assert_close(logits, compute_plain_logits(classifier, pairs))
    assert [classifier.labels[i].lower() for i in logits.argmax(1)] == ["entailment", "contradiction"]


def get_block_modules(classifier):
    """Return block 1 and the output projections of its attention and MLP, by each architecture's own names."""
    paths = {
        "distilbert": ("attention.out_lin", "ffn.lin2"),
        "gpt2": ("attn.c_proj", "mlp.c_proj"),
        "llama": ("self_attn.o_proj", "mlp.down_proj"),
    }.get(classifier.model.config.model_type, ("attention.output.dense", "output.dense"))
    block = tiny.blocks(classifier.model)[1]
    return block, *map(block.get_submodule, paths)


@pytest.mark.parametrize("model_type", TYPES_WITH_SITES)
@torch.no_grad()
def test_classifier_sites_equal_hidden_states_and_plain_hooks(model_type):
    classifier, texts = tiny.classifier(model_type), [*PROMPTS, (PROMPTS[0], PROMPTS[2])]
    activations = classifier.read(texts, classifier.sites, at=slice(None), pool="none")
    assert (classifier.n_layers, classifier.n_heads, classifier.d_model) == (2, 4, 32)
    absent_count = {"gpt2": 0, "llama": 0, "deberta": 5, "deberta-v2": 2}.get(model_type, 1)
    assert len(activations) == 1 + 2 * (11 - absent_count)
    _, attention_projection, mlp_projection = get_block_modules(classifier)
    recorded = {}
    for module in (classifier.model.get_input_embeddings(), attention_projection, mlp_projection):
        module.register_forward_hook(lambda module, args, output: recorded.update({module: (args[0], output.clone())}))
    for row, inputs in enumerate(classifier.encode_texts(texts)):
        tensors = {name: torch.tensor([values]) for name, values in inputs.items()}
        hidden_states = classifier.model(**tensors, output_hidden_states=True).hidden_states
        expected = {
            "hook_embed": recorded[classifier.model.get_input_embeddings()][1],
            "blocks.0.hook_resid_pre": hidden_states[0],
            "blocks.0.hook_resid_post": hidden_states[1],
            "blocks.1.hook_resid_pre": hidden_states[1],
            "blocks.1.attn.hook_z": recorded[attention_projection][0].unflatten(-1, (4, 8)),
            "blocks.1.hook_attn_out": recorded[attention_projection][1],
            "blocks.1.mlp.hook_post": recorded[mlp_projection][0],
            "blocks.1.hook_mlp_out": recorded[mlp_projection][1],
        }
        if "blocks.1.attn.hook_pattern" in activations:
            pattern, v = (activations[f"blocks.1.attn.hook_{name}"][row] for name in ("pattern", "v"))
            z = torch.einsum("qhk,khd->qhd", pattern[..., : len(v)], v.repeat_interleave(4 // v.shape[1], dim=1))
            assert_close(z, expected["blocks.1.attn.hook_z"][0])
        for site, tensor in expected.items():
            assert_close(activations[site][row], tensor[0])


@pytest.mark.parametrize("model_type", TYPES_WITH_SITES)
def test_classifier_edits_equal_plain_hooks(model_type):
    classifier, site = tiny.classifier(model_type), "blocks.1.hook_resid_pre"
    vectors = 3 * torch.randn(len(PROMPTS), 32, generator=torch.Generator().manual_seed(0))
    edit = Add(site, vectors, at=NAMES)  # rows 1 and 5 have the same text, and different vectors
    logits = classifier.logits(PROMPTS, edits=edit)
    assert torch.equal(classifier.with_edits(edit).logits(PROMPTS), logits)
    assert (logits - classifier.logits(PROMPTS)).abs().amax(1).min() > 1e-3
    block, _, _ = get_block_modules(classifier)
    for row, [position] in enumerate(classifier.positions(PROMPTS, NAMES)):
        offset = torch.zeros(len(classifier.tokens(PROMPTS[row])), 32)
        offset[position] = vectors[row]
        with block.register_forward_pre_hook(lambda module, args, offset=offset: (args[0] + offset, *args[1:])):
            assert_close(logits[row], compute_plain_logits(classifier, [PROMPTS[row]])[0])


def test_span_selects_tokens_in_either_text_of_a_pair():
    classifier, pair = tiny.classifier(), ("In Paris now", "To Rome or Paris")
    positions = classifier.tokens(pair).reset_index().groupby("token").position.agg(list)
    spans = ["Rome", Span("Paris", occurrence=0), Span("Paris", occurrence=1)]
    assert classifier.positions([pair], [spans]) == [positions[" Rome"] + positions[" Paris"]]


def test_classifier_rejects_ambiguous_sites_and_positions():
    classifier, site = tiny.classifier(), "blocks.1.hook_resid_post"
    with pytest.raises(ValueError, match="needs `at`"):
        classifier.read(PROMPTS, site)
    with pytest.raises(ValueError, match="occurs 2 times"):
        classifier.read([("Hi Bach", "Bach")], site, at="Bach")
    with pytest.raises(ValueError, match=r"shape \[1, 32\], which is not \[batch, position"):
        classifier.read(["#" * 30], "bert.pooler", at=0)  # 32 tokens, which is also the pooler's width
    assert classifier.with_edits(Add(site, 1)).fingerprint() is None
    encoder_decoder = tiny.classifier("bart")
    assert encoder_decoder.sites == []
    with pytest.raises(ValueError, match="an encoder-decoder has none"):
        encoder_decoder.read(PROMPTS, "model.decoder.layers.0", at=0)


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("fnet", {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 24}),
        ("xlnet", {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 24}),
        ("convbert", {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}),
    ],
)
def test_classifier_that_padding_affects_equals_unbatched_transformers(model_type, sizes):
    tokenizer = tiny.encoder_tokenizer()
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    config = transformers.AutoConfig.for_model(model_type, initializer_range=0.2, **ids | sizes)
    torch.manual_seed(0)
    classifier = kit.load(transformers.AutoModelForSequenceClassification.from_config(config), tokenizer=tokenizer)
    with torch.no_grad():
        expected = torch.cat([classifier.model(torch.tensor([tokenizer.encode(text)])).logits for text in tiny.PROMPTS])
    tiny.assert_close(classifier.logits(tiny.PROMPTS), expected)
    with pytest.raises(ValueError, match="Padding affects"):
        classifier.forward(classifier.encode_texts(tiny.PROMPTS))


@pytest.mark.parametrize("model_type", tiny.CLASSIFIERS)
def test_classifier_that_ignores_padding_batches_unequal_lengths(model_type):
    classifier = tiny.classifier(model_type)
    assert len(list(classifier.group_rows(classifier.encode_texts(tiny.PROMPTS)))) == 1
