"""Models with random weights in the shapes of the papers' models, and a tokenizer trained on the bundled data."""

import functools
import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import kit
from kit import store

LLAMA, PYTHIA = "Llama-2-7B", "Pythia-410M"
CONFIGS = {
    LLAMA: {
        "model_type": "llama",
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
    },
    PYTHIA: {
        "model_type": "gpt_neox",
        "vocab_size": 50304,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "max_position_embeddings": 2048,
    },
}
EOS = "</s>"
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


@functools.cache
def train_tokenizer():
    """Return the JSON of a byte-level BPE tokenizer. It has seen no entity names, so those take several tokens."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False)
    questions = [
        (store.get_bundled_directory("data") / name).read_text("utf-8") for name in ("questions.csv", "passages.csv")
    ]
    backend.train_from_iterator([*kit.data.read_texts().text, *questions], trainer)
    return backend.to_str()


def build_tokenizer(vocabulary_size):
    definition = json.loads(train_tokenizer())
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {f"Ġword{index}": index for index in range(len(vocabulary), vocabulary_size)}
    backend = Tokenizer.from_str(json.dumps(definition))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=EOS, pad_token=EOS, padding_side="left", chat_template=CHAT_TEMPLATE
    )


def build_model(name, device, dtype, **overrides):
    config = AutoConfig.for_model(**CONFIGS[name] | overrides, bos_token_id=0, eos_token_id=0, pad_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():  # no row ends early, so every side generates the same number of tokens
        model.get_output_embeddings().weight[config.eos_token_id] = 0
    return kit.load(model, tokenizer=build_tokenizer(config.vocab_size))
