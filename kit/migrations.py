"""The model hashes in the keys of training checkpoints that version 0.1.0 wrote, so that those checkpoints resume."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kit import hashing

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_PINNED_TRANSFORMERS_VERSION = "5.23.0"
_LATER_CONFIG_KEYS = {"falcon": ["num_key_value_heads"]}  # by model type: derived entries that the pinned version lacks


def compute_legacy_fingerprint(model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> str:
    """Return the hash in a checkpoint of consistency training or of a classifier."""
    excluded_keys = ["transformers_version", *_LATER_CONFIG_KEYS.get(model.config.model_type, [])]
    config = {key: value for key, value in model.config.to_diff_dict().items() if key not in excluded_keys}
    return hashing.compute_hash(
        [str(sorted(config.items())), model.state_dict(), tokenizer.chat_template, tokenizer.get_vocab()]
    )


def compute_legacy_codebook_fingerprints(model: "PreTrainedModel", codebook_state: object) -> Iterator[str]:
    """Yield the hashes that a checkpoint of `codebook.finetune` may have, which cover the version of transformers."""
    config = json.loads(model.config.to_json_string())
    for key in _LATER_CONFIG_KEYS.get(model.config.model_type, []):
        config.pop(key, None)
    for version in dict.fromkeys([_PINNED_TRANSFORMERS_VERSION, config["transformers_version"]]):
        serialized = json.dumps(config | {"transformers_version": version}, indent=2) + "\n"
        yield hashing.compute_hash([serialized, model.state_dict(), codebook_state])
