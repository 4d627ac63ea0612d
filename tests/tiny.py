"""Tiny random models of common families, and slow references written with plain transformers."""

import copy
import dataclasses
import functools
from contextlib import ExitStack

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

import kit

PROMPTS = [
    "In what year was Ada Lovelace born?",
    "In what year was Bach born?",
    "Hi",
    "In what year was Ada Yonath born?",
    "The capital of France is known to every child in the world, and it is",
    "In what year was Bach born?",
]
NAMES = ["Ada Lovelace", "Bach", "Hi", "Ada Yonath", "France", "Bach"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
GATED = {"intermediate_size": 48, "num_key_value_heads": 2}
FAMILIES = {
    "gpt2": ("gpt2", {}),
    "gpt_neo": ("gpt_neo", {"attention_types": [[["global", "local", "global"], 1]], "window_size": 64}),
    "gpt_neo_short_window": ("gpt_neo", {"attention_types": [[["global", "local", "global"], 1]], "window_size": 6}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 48}),
    "llama": ("llama", GATED),
    "mistral": ("mistral", GATED | {"sliding_window": 64}),
    "mistral_short_window": ("mistral", GATED | {"sliding_window": 6}),
    "falcon": ("falcon", {}),
    "falcon_new": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon_alibi": ("falcon", {"alibi": True, "multi_query": False, "parallel_attn": False}),
    "qwen2": ("qwen2", GATED),
    "qwen3": ("qwen3", GATED | {"head_dim": 16}),
    "gemma": ("gemma", GATED | {"head_dim": 16}),
    "gemma2": ("gemma2", GATED | {"head_dim": 16, "sliding_window": 12, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GATED | {"head_dim": 16, "sliding_window": 12}),
    "phi": ("phi", {"intermediate_size": 48}),
    "olmo2": ("olmo2", GATED),
    "smollm3": ("smollm3", GATED),
    "bloom": ("bloom", {}),  # not a family that gets prefix trees
}


@functools.cache
def tokenizer(bos=True):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=340, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    backend.train_from_iterator([*PROMPTS, " Paris Rome Anna"] * 2 + [" Paris Rome Anna"] * 5, trainer)
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def build(family, **overrides):
    model_type, family_overrides = FAMILIES.get(family, (family, {}))
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 128}
    ids = {"vocab_size": len(tokenizer()), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = AutoConfig.for_model(model_type, **sizes | ids | {"initializer_range": 0.2} | family_overrides | overrides)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


def load(family, **overrides):
    return kit.load(build(family, **overrides), tokenizer=tokenizer())


def load_offloaded(directory, offload_directory):
    """Load a saved Llama model with its blocks on disk."""
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
    options = {"device_map": device_map | {"model.layers": "disk"}, "offload_folder": offload_directory}
    return kit.load(directory, tokenizer=tokenizer(), **options)


@torch.no_grad()
def plain_logits(model, ids, changes=()):
    """Return the logits of one unpadded, uncached pass. `changes` has (module, in-place edit of its output) pairs."""

    def apply_change(change, module, args, output):
        x = (output[0] if isinstance(output, tuple) else output).clone()
        change(x[0])
        return (x, *output[1:]) if isinstance(output, tuple) else x

    with ExitStack() as stack:
        for module, change in changes:
            stack.enter_context(module.register_forward_hook(functools.partial(apply_change, change)))
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def generate_plain_greedy(model, ids, token_count, changes=(), eos=1):
    """Return the new token ids of greedy decoding without a cache."""
    new_ids = []
    while len(new_ids) < token_count and eos not in new_ids:
        new_ids.append(int(plain_logits(model, ids + new_ids, changes)[-1].argmax()))
    return new_ids


def blocks(model):
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


def disable_kv_cache(lm):
    """Make `lm` prefill its rows again for every token."""
    capabilities = dataclasses.replace(lm.capabilities, cache_widths=())
    lm.backend = copy.copy(lm.backend)
    lm.backend.get_capabilities = lambda decoding: capabilities


def record_token_counts(lm, module, monkeypatch):
    """Return a list that gets the number of tokens in each call of `module`. A hook would turn optimisations off."""
    assert lm.capabilities  # so that the self-checks are not recorded
    token_counts, forward = [], module.forward

    def record_call(hidden_states, *args, **kwargs):
        token_counts.append(hidden_states.shape[:2].numel())
        return forward(hidden_states, *args, **kwargs)

    monkeypatch.setattr(module, "forward", record_call)
    return token_counts


def list_hooks(model):
    return [(name, *module._forward_hooks, *module._forward_pre_hooks) for name, module in model.named_modules()]


def assert_close(actual, expected, tolerance=1e-4):
    """Assert equality to within `tolerance` times the largest magnitude in `expected`."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


CLASSIFIERS = {
    "bert": {"intermediate_size": 48},
    "roberta": {"intermediate_size": 48},
    "distilbert": {"hidden_dim": 48},
    "deberta": {"intermediate_size": 48},
    "deberta-v2": {"intermediate_size": 48},
    "bart": {
        "decoder_layers": 2,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 48,
        "decoder_ffn_dim": 48,
        "init_std": 0.2,
    },
    "gpt2": {"pad_token_id": None},
    "llama": GATED,
}


@functools.cache
def encoder_tokenizer():
    backend = Tokenizer.from_str(tokenizer().backend_tokenizer.to_str())
    specials = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B </s>", specials)
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokens)


def classifier(model_type="bert", labels=("yes", "no", "maybe"), **overrides):
    model_tokenizer = tokenizer() if model_type in ("gpt2", "llama") else encoder_tokenizer()
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
    ids = {
        "vocab_size": len(model_tokenizer),
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": model_tokenizer.pad_token_id,
    }
    settings = (
        sizes
        | ids
        | {"initializer_range": 0.2, "id2label": dict(enumerate(labels))}
        | CLASSIFIERS[model_type]
        | overrides
    )
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model(model_type, **settings))
    return kit.load(model, tokenizer=model_tokenizer)
