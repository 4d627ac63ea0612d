"""peft adapters: loading one whole, and refusing the types that the engine cannot run."""

import re
from collections.abc import Sequence

from transformers import PreTrainedModel

from kit.hooks import hub

_WEIGHT_FILENAMES = ("adapter_model.safetensors", "adapter_model.bin")
_TASK_TYPES = (None, "CAUSAL_LM", "SEQ_CLS")
_HEAD_WEIGHT_PATTERN = re.compile(r"(score|classifier|classification_head)(\.\w+)?\.weight")


def check_adapter_configs(model: object) -> None:
    """Refuse an adapter that works only through its `PeftModel`, since the engine calls the model inside it."""
    for config in getattr(model, "peft_config", {}).values():
        _check_config(config)


class Adapter:
    """An adapter checkpoint, which is validated before its base model is loaded.

    Attributes:
        base_name: The name of the base model.
        base_options: The options to load it with. The caller's `revision` and `subfolder` locate the adapter.
        weight_shapes: The shape of each stored weight, by its name in the base model.
    """

    def __init__(self, name: str, options: hub.LoadOptions) -> None:
        from peft import PeftConfig, load_peft_weights

        # peft gets a local directory, since it would contact the hub in spite of `local_files_only`.
        paths = (hub.find_file(name, filename, options) for filename in _WEIGHT_FILENAMES)
        if (weights_path := next(filter(None, paths), None)) is None:
            raise ValueError(f"{name} has an adapter's config, but no {_WEIGHT_FILENAMES[0]}.")
        self.name, self._directory = name, str(weights_path.parent)
        self.config = PeftConfig.from_pretrained(self._directory)
        _check_config(self.config)
        if self.config.task_type not in _TASK_TYPES:
            raise ValueError(f"{name} has task_type={self.config.task_type!r}; CAUSAL_LM and SEQ_CLS adapters work.")
        if not self.config.base_model_name_or_path:
            raise ValueError(f"{name} has no base_model_name_or_path; load it with peft, and pass that model instead.")
        self.base_name: str = self.config.base_model_name_or_path
        self.base_options = {key: options[key] for key in options.keys() - {"subfolder"}}
        self.base_options["revision"] = self.config.revision
        weights = load_peft_weights(self._directory, device="cpu")
        self.weight_shapes = {key.removeprefix("base_model.model."): weight.shape for key, weight in weights.items()}

    def get_head_labels(self, labels: Sequence[str] | None, base_labels: list[str] | None) -> Sequence[str] | None:
        """Return the classes of the adapter's own head, or None if it has none. peft stores no class names."""
        widths = [shape[0] for key, shape in self.weight_shapes.items() if _HEAD_WEIGHT_PATTERN.fullmatch(key)]
        if not widths:
            if self.config.task_type == "SEQ_CLS" and not base_labels:
                raise ValueError(f"{self.name} has task_type='SEQ_CLS', but neither it nor its base model has a head.")
            return None
        class_count = min(widths)  # a head's inner layer is as wide as the model
        if labels is not None and len(labels) != class_count:
            raise ValueError(f"{self.name} has a head of {class_count} classes, but labels={list(labels)}.")
        has_base_classes = base_labels and len(base_labels) == class_count
        return labels or (base_labels if has_base_classes else [f"LABEL_{index}" for index in range(class_count)])

    def attach(self, base_model: PreTrainedModel) -> PreTrainedModel:
        """Insert the adapter's layers into `base_model`, and return it. Every stored weight must find its layer."""
        from peft import PeftModel

        if any(weight.is_meta for weight in base_model.parameters()):
            raise ValueError(
                f"{self.name} is an adapter, which cannot be loaded onto offloaded weights; use a device_map without "
                "offloading, or load a checkpoint that has the adapter merged."
            )
        if self.config.task_type == "CAUSAL_LM":  # that wrapper would refuse a base model with a new head
            self.config.task_type = None
        try:
            adapted = PeftModel.from_pretrained(
                base_model, self._directory, config=self.config, strict_adapter_check="error"
            )
        except RuntimeError as error:
            if "state_dict" not in str(error):
                raise
            raise ValueError(
                f"The weights of {self.name} do not match its base model {self.base_name}; save the adapter again "
                f"from a model that peft has wrapped once. {str(error)[:300]}"
            ) from None
        return adapted.get_base_model()


def _check_config(config: object) -> None:
    if getattr(config, "is_prompt_learning", False):
        raise ValueError("Prompt-learning adapters add hidden tokens, which positions cannot count; LoRA works.")
    if tokens := getattr(config, "alora_invocation_tokens", None):
        raise ValueError(
            f"An activated LoRA (alora_invocation_tokens={tokens}) would never activate; plain LoRA works."
        )
    if getattr(config, "peft_type", None) in ("XLORA", "POLY"):
        raise ValueError(f"A {type(config).__name__} adapter needs inputs that only peft supplies; plain LoRA works.")
