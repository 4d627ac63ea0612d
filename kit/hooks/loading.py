"""`kit.load`: from a hub name, a directory or a live model to a `LanguageModel` or a `Classifier`."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, overload

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from kit import memory
from kit.hooks import hub
from kit.hooks.adapters import Adapter, check_adapter_configs
from kit.hooks.backend import Backend
from kit.hooks.chat import bind_chat_options
from kit.hooks.classifier import Classifier
from kit.hooks.language_model import LanguageModel
from kit.hooks.runner import get_input_device
from kit.hooks.sites import is_classifier

type Checkpoint = str | os.PathLike[str]  # a hub name or a directory
type TokenizerSource = Checkpoint | transformers.PreTrainedTokenizerBase | None
type Device = str | torch.device | None

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@overload
def load(
    model: Checkpoint | torch.nn.Module, *, tokenizer: TokenizerSource = ..., device: Device = ...,
    dtype: str | torch.dtype | None = ..., revision: str | None = ..., batch_tokens: int | None = ...,
    labels: None = ..., chat_options: Mapping[str, object] | None = ..., **options: object,
) -> LanguageModel | Classifier: ...  # fmt: skip
@overload
def load(
    model: Checkpoint, *, tokenizer: TokenizerSource = ..., device: Device = ...,
    dtype: str | torch.dtype | None = ..., revision: str | None = ..., batch_tokens: int | None = ...,
    labels: Sequence[str], chat_options: Mapping[str, object] | None = ..., **options: object,
) -> Classifier: ...  # fmt: skip
def load(
    model: Checkpoint | PreTrainedModel,
    *,
    tokenizer: TokenizerSource = None,
    device: Device = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    batch_tokens: int | None = None,
    labels: Sequence[str] | None = None,
    chat_options: Mapping[str, object] | None = None,
    **options: object,
) -> LanguageModel | Classifier:
    """Load a causal language model or a sequence classifier, in evaluation mode.

    Args:
        model: A hub name, a directory (of a peft adapter too), a transformers or peft model, or a TransformerBridge.
        tokenizer: A tokenizer or its name. The default is the model's own.
        device: The default is a GPU if there is one. A live model stays where it is.
        dtype: The default is float32 on a CPU, and the checkpoint's on a GPU. A live model keeps its own.
        revision: A branch, tag or commit on the hub.
        batch_tokens: The maximum number of tokens in one forward pass: by default 1,024 on a CPU, and otherwise
            8,192. Lower it if memory runs out.
        labels: Load a checkpoint as a classifier of these classes. Unless it already is one, its final layer is zero.
        chat_options: Variables of the chat template, such as `{"enable_thinking": False}`, for every chat.
        **options: Further arguments of `from_pretrained`, such as `device_map` or `quantization_config`.

    Returns:
        A `Classifier` if the model is a sequence classifier or `labels` is given, and otherwise a `LanguageModel`.

    Example:
        >>> kit.load(lm.model, tokenizer=lm.tokenizer)
        LanguageModel(HuggingFaceTB/SmolLM2-135M-Instruct: 30 blocks of width 576)
    """
    if isinstance(dtype, str) and dtype not in _DTYPES:
        raise ValueError(f"Unknown dtype={dtype!r}; choose from {', '.join(_DTYPES)}.")
    if str(device).startswith("cuda") and not torch.cuda.is_available():
        raise ValueError(f"device={device!r}, but torch finds no GPU here; use device='cpu'.")
    if batch_tokens is not None and batch_tokens < 1:
        raise ValueError(f"batch_tokens must be at least 1, got {batch_tokens}.")
    dtype = _DTYPES[dtype] if isinstance(dtype, str) else dtype
    options["revision"] = revision

    if isinstance(model, str | os.PathLike):
        backend, has_new_head = _load_checkpoint(os.fspath(model), tokenizer, device, dtype, labels, options)
    elif labels is not None:
        raise ValueError("`labels` gives a checkpoint a new head, so `model` must be a name or a directory.")
    else:
        backend, has_new_head = _wrap_live_model(model, tokenizer, device, dtype, options), False
    if chat_options:
        backend.tokenizer = bind_chat_options(backend.tokenizer, chat_options)
        if backend.source:
            backend.source[1]["chat_options"] = json.dumps(dict(chat_options), sort_keys=True)

    batch_tokens = batch_tokens or (1024 if backend.model.device.type == "cpu" else 8192)  # a CPU's caches are small
    if not backend.is_classifier:
        return LanguageModel(backend, batch_tokens)
    classifier = Classifier(backend, batch_tokens)
    for weight in classifier.head.parameters() if has_new_head else ():  # so that it cannot pass for a trained head
        if weight.is_meta:
            raise ValueError(f"labels={labels} adds a head, which cannot be offloaded; change `device_map`.")
        torch.nn.init.zeros_(weight)
    return classifier


def load_language_model(model: Checkpoint | PreTrainedModel | LanguageModel, **options: Any) -> LanguageModel:
    """Return `model` if it is already a `LanguageModel`, and otherwise `load` it. A classifier is an error."""
    if isinstance(model, LanguageModel) and options.get("chat_options"):
        raise ValueError("`model` is already loaded, so chat_options has no effect; pass it to kit.load.")
    lm = model if isinstance(model, LanguageModel) else load(model, **options)
    if not isinstance(lm, LanguageModel):
        raise ValueError(f"model must be a causal language model, and {lm.model.name_or_path!r} is a classifier.")
    return lm


def get_default_device() -> str:
    """Return the name of a GPU if there is one, and otherwise "cpu"."""
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def read_checkpoint_labels(name: str, **options: object) -> list[str] | None:
    """Return the classes of a checkpoint, or None if it is not a sequence classifier. No weights are loaded."""
    with hub.translate_hub_errors(name):
        return _get_labels(AutoConfig.from_pretrained(name, **hub.get_hub_kwargs(name, options)))


def _load_checkpoint(
    name: str,
    tokenizer: TokenizerSource,
    device: Device,
    dtype: torch.dtype | None,
    labels: Sequence[str] | None,
    options: hub.LoadOptions,
) -> tuple[Backend, bool]:
    """Return the backend of a model or an adapter, and whether its classification head is new."""
    details, base_options = {}, options
    with hub.translate_hub_errors(name):
        adapter = Adapter(name, options) if hub.find_file(name, "adapter_config.json", options) else None
        if adapter is None:
            model, has_new_head = _load_weights(name, device, dtype, labels, options)
        else:
            base_options = adapter.base_options
            model, has_new_head = _load_adapted_weights(adapter, device, dtype, labels)
            details = {
                "base_model": adapter.base_name,
                "base_revision": hub.get_revision(adapter.base_name, base_options),
            }
            if tokenizer is None and hub.find_file(name, "tokenizer_config.json", options):
                tokenizer = transformers.AutoTokenizer.from_pretrained(name, **hub.get_hub_kwargs(name, options))
    details |= {
        "revision": hub.get_revision(name, options, "adapter_config.json" if adapter else "config.json"),
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type,
    }
    return Backend(model.eval(), _load_tokenizer(tokenizer, model, base_options), source=(name, details)), has_new_head


def _load_adapted_weights(
    adapter: Adapter, device: Device, dtype: torch.dtype | None, labels: Sequence[str] | None
) -> tuple[PreTrainedModel, bool]:
    """Return an adapter's base model with the adapter inserted, and whether its classification head is new."""
    head_labels = adapter.get_head_labels(labels, read_checkpoint_labels(adapter.base_name, **adapter.base_options))
    stored_keys = set(adapter.weight_shapes) if head_labels else None
    with hub.translate_hub_errors(adapter.base_name):
        model, has_new_head = _load_weights(
            adapter.base_name, device, dtype, head_labels or labels, adapter.base_options, stored_keys
        )
    return adapter.attach(model), has_new_head and not head_labels


def _wrap_live_model(
    model: PreTrainedModel,
    tokenizer: TokenizerSource,
    device: Device,
    dtype: torch.dtype | None,
    options: hub.LoadOptions,
) -> Backend:
    hook_points = None
    if hasattr(model, "original_model") and hasattr(model, "hook_dict"):  # a TransformerBridge
        tokenizer = model.tokenizer if tokenizer is None else tokenizer
        model, hook_points = model.original_model, model.hook_dict
    model = unwrap_model(model)
    if device is not None or dtype is not None:
        model.to(device=device, dtype=dtype)
    return Backend(model.eval(), _load_tokenizer(tokenizer, model, options), hook_points)


def _load_tokenizer(
    tokenizer: TokenizerSource, model: PreTrainedModel, options: hub.LoadOptions
) -> transformers.PreTrainedTokenizerBase:
    if not isinstance(tokenizer, str | os.PathLike | None):
        return tokenizer
    if not (name := os.fspath(tokenizer or model.name_or_path)):
        raise ValueError("This model was not loaded from a checkpoint, so it needs tokenizer=...")
    with hub.translate_hub_errors(name):
        hub_kwargs = hub.get_hub_kwargs(name, options if name == model.name_or_path else {})
        return transformers.AutoTokenizer.from_pretrained(name, **hub_kwargs)


def _load_weights(
    name: str,
    device: Device,
    dtype: torch.dtype | None,
    labels: Sequence[str] | None,
    options: hub.LoadOptions,
    adapter_keys: set[str] | None = None,
) -> tuple[PreTrainedModel, bool]:
    """Return the transformers model of a checkpoint, and whether its classification head is new.

    `adapter_keys` are the weights of an adapter with a trained head, which must cover all that the checkpoint lacks.
    """
    hub_kwargs = hub.get_hub_kwargs(name, options)
    # transformers would otherwise download executable kernels from the hub, wherever it finds a GPU.
    options = {"use_kernels": "kernel_config" in options} | options | hub_kwargs
    if hub_kwargs.get("local_files_only"):  # transformers does not pass this on when it looks for an adapter
        options.setdefault("adapter_kwargs", {"local_files_only": True})
    config = AutoConfig.from_pretrained(name, **hub_kwargs)
    head_options = _get_head_options(config, labels)
    classifies = head_options or _get_labels(config)
    auto_class: Any = transformers.AutoModelForSequenceClassification
    if not classifies:
        _check_decoder(config, name)
        is_wrapper = _is_multimodal_wrapper(config)
        auto_class = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    options = _get_placement_options(config, device, dtype, options) | head_options | options

    with hub.refuse_hub_kernels(name, options), ExitStack() as stack:
        if not {"device_map", "quantization_config"} & options.keys():
            _check_memory(auto_class, config, name, options)
        if classifies:  # unused pretraining layers and a new head are expected, and other weights are checked below
            stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
            transformers.logging.set_verbosity_error()
            stack.enter_context(torch.random.fork_rng())
            torch.manual_seed(0)  # a new head's inner layer is random, and cached encodings depend on it
        model, report = auto_class.from_pretrained(name, output_loading_info=True, **options)
        if getattr(model, "is_quantized", False) or getattr(config, "_experts_implementation", None):
            with torch.no_grad():  # these request their kernels in the first forward pass
                model.base_model(torch.zeros(1, 2, dtype=torch.long, device=get_input_device(model)))
    missing = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if adapter_keys:
        missing -= adapter_keys
    elif head_options:
        missing = {key for key in missing if key.startswith(f"{model.base_model_prefix}.") and ".pooler." not in key}
    if missing:
        raise ValueError(f"{name} lacks weights that would be left random, such as {min(missing)}.")
    return model, bool(head_options)


def _get_labels(config: PreTrainedConfig) -> list[str] | None:
    has_labels = any(map(is_classifier, config.architectures or ()))
    return [str(config.id2label[index]) for index in range(config.num_labels)] if has_labels else None


def _get_head_options(config: PreTrainedConfig, labels: Sequence[str] | None) -> hub.LoadOptions:
    """Return the options that give a checkpoint a new head for `labels`, or none if it keeps its own."""
    if labels is None or sorted(labels) == sorted(_get_labels(config) or ()):
        return {}
    if len(set(labels)) < max(len(labels), 2):
        raise ValueError(f"A classifier needs two or more different labels, got labels={list(labels)}.")
    return {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
        "problem_type": None,
        "ignore_mismatched_sizes": True,
    }


def _get_placement_options(
    config: PreTrainedConfig, device: Device, dtype: torch.dtype | None, options: hub.LoadOptions
) -> hub.LoadOptions:
    """Return the `dtype` and, unless the model goes on the CPU, the `device_map` to load it with."""
    if device is None and "device_map" not in options:
        device = "auto" if torch.cuda.is_available() else get_default_device()
    if dtype is None:
        on_gpu = torch.cuda.is_available() and str(device) != "cpu"
        dtype = config.dtype if on_gpu and config.dtype else torch.float32
        if dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
            dtype = torch.float16
    return {"dtype": dtype} if str(device) == "cpu" else {"dtype": dtype, "device_map": device}


def _check_memory(auto_class: Any, config: PreTrainedConfig, name: str, options: hub.LoadOptions) -> None:
    """Raise `MemoryError` if the model's config shows that it will not fit, before its weights are downloaded."""
    if getattr(config, "quantization_config", None):
        return
    with torch.device("meta"):
        model = auto_class.from_config(copy.deepcopy(config), trust_remote_code=options["trust_remote_code"])
    dtype = options["dtype"]
    dtype_advice = "dtype='bfloat16' to halve that, " if dtype.itemsize > 2 else ""
    advice = f"Use {dtype_advice}a GPU or a smaller model, or device='auto' to keep what does not fit on disk."
    description = f"{name}, in {str(dtype).removeprefix('torch.')},"
    memory.check_available_memory(model.num_parameters() * dtype.itemsize, description, advice)


def unwrap_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return the transformers model, without a peft wrapper, and check that it is of a supported type."""
    check_adapter_configs(model)
    if hasattr(model, "get_base_model"):  # peft puts its layers inside the base model
        model = model.get_base_model()
    architecture = type(model).__name__
    if not isinstance(model, PreTrainedModel) or not (is_classifier(architecture) or model.can_generate()):
        raise TypeError(
            "`model` must be a name, a directory, a causal language model, a sequence classifier or a "
            f"TransformerBridge, got {architecture}."
        )
    if not is_classifier(architecture):
        _check_decoder(model.config, architecture)
    return model


def _is_multimodal_wrapper(config: PreTrainedConfig) -> bool:
    """Return whether transformers offers a checkpoint's language model only together with its image encoder."""
    has_causal_class = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and not has_causal_class


def _check_decoder(config: PreTrainedConfig, name: str) -> None:
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    is_custom = not type(config).__module__.startswith("transformers.")
    causal_classes = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    has_causal_class = is_custom or config.model_type in causal_classes or name in causal_classes.values()
    predicts_placeholder = config.model_type in ("xlm", "xlnet")  # these generate at a token that they append
    has_blocks = hasattr(config.get_text_config(), "num_hidden_layers")  # not so in a hierarchy of several stacks
    is_unsupported = (
        is_encoder or predicts_placeholder or not has_blocks or getattr(config, "is_encoder_decoder", False)
    )
    if is_unsupported or not (has_causal_class or _is_multimodal_wrapper(config)):
        raise ValueError(
            f"{name} is a {config.model_type} model, not a causal language model such as GPT-2 or Llama, and has no "
            "classification head; `labels` would add one to train."
        )
