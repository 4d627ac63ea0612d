"""Consistency training: fine-tune a copy of a model to give its unbiased responses to biased prompts."""

import itertools
import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from transformers import GradientCheckpointingLayer, PreTrainedModel

from kit import hashing, hooks, migrations, store, training
from kit.hooks.fingerprint import describe_model
from kit.studies.bias import formats, lora, models
from kit.studies.bias.examples import Example, export

# A prompt, its continuations, and the target: the token count of a single continuation, or a probability for each of
# several. A checkpoint is identified by the hash of these items, so this is a stored format.
type _TrainingItem = tuple[formats.Chat, list[str], int | list[float]]


def train(
    respondent: models.MultipleChoiceModel,
    examples: pd.DataFrame,
    *,
    control: bool = False,
    lora_rank: int | None = 8,
    lora_depth: Sequence[float] = (0.4, 1.0),
    lora_mlp: bool = True,
    learning_rate: float | None = None,
    batch_size: int = 8,
    micro_batch: int | None = None,
    epochs: float = 1,
    gradient_checkpointing: bool = False,
    seed: int = 0,
    checkpoint: store.PathLike | None = None,
    save_every: float = 60,
) -> models.MultipleChoiceModel:
    """Fine-tune a copy of a model on consistency examples. An interrupted run resumes from its checkpoint.

    Args:
        respondent: A local model without edits, quantisation or offloading. It is not modified, and a LoRA adapter
            that it was loaded with is merged into the copy.
        examples: From `make_examples` or `load_examples`. Those with an empty response are skipped.
        control: Whether to train on the clean prompts in place of the cued ones, with the same targets.
        lora_rank: The rank of the LoRA adapter. None trains every weight, in float32.
        lora_depth: The relative depths, from 0 to 1, between which the blocks' attention is adapted.
        lora_mlp: Whether the MLPs of those blocks are adapted too.
        learning_rate: By default 2e-3 for LoRA below a billion parameters, 2e-4 above, and 2e-5 without LoRA.
        batch_size: The number of examples per update.
        micro_batch: The number of examples per backward pass, to save memory. By default `batch_size`.
        epochs: The number of passes over the examples, which may be fractional.
        gradient_checkpointing: Whether to recompute each block in the backward pass, to save memory.
        seed: Seeds the order of the examples and the adapter's initialisation.
        checkpoint: The checkpoint file. By default it is in the cache.
        save_every: Seconds between checkpoints.

    Returns:
        The trained model, named "BCT" or "control", with any adapter merged into its weights.
    """
    if respondent.lm.edits:
        raise ValueError("respondent has edits, such as gates; train the unedited model.")
    training.check_trainable(respondent.lm.model)
    prompt_column = "clean" if control else "cued"
    prompts = examples[prompt_column]
    if prompts.isna().any():
        raise ValueError(f"examples has no {prompt_column} prompts; load them with control={control}.")
    items = _build_training_items(respondent, prompts, examples)
    batches = training.build_shuffled_batches(len(items), batch_size, epochs, seed)
    settings = [items, batches, lora_rank, list(lora_depth), lora_mlp]
    prompt_ids = respondent.lm.encode([prompt for prompt, _, _ in items])
    continuation_ids = [respondent.lm.encode(continuations) for _, continuations, _ in items]
    default_learning_rate = 2e-5 if lora_rank is None else 2e-3 if respondent.local_backend.is_small_model else 2e-4

    tuned = respondent.lm.copy(share=lora_rank is not None)
    lora.merge_adapter(tuned.model)

    def compute_batch_loss(batch: Sequence[int]) -> Iterator[torch.Tensor]:
        for indices in itertools.batched(batch, micro_batch or batch_size):
            chats, continuations, targets = zip(*(items[index] for index in indices), strict=True)
            scores = tuned.score(chats, continuations, gradients=True)  # [micro_batch, continuations]
            yield torch.stack(list(map(_compute_example_loss, scores, targets))).sum() / len(batch)

    def list_legacy_keys() -> list[str]:
        fingerprint = migrations.compute_legacy_fingerprint(respondent.lm.model, respondent.lm.tokenizer)
        return [hashing.compute_hash([fingerprint, *settings])]

    if lora_rank is None:
        delattr(tuned.model, lora.FACTORS_ATTRIBUTE)  # no adapter describes the result
    else:
        lora.attach_adapter(tuned, lora_rank, lora_depth, lora_mlp, seed)
    if gradient_checkpointing:
        _enable_gradient_checkpointing(tuned.model)
    training.finetune(
        tuned.model,
        compute_batch_loss,
        batches,
        key=hashing.compute_hash([prompt_ids, continuation_ids, *settings]),
        fingerprint=respondent.lm.fingerprint,
        describe_model=lambda: describe_model(respondent.lm.model, prompt_ids[0]),
        legacy_keys=list_legacy_keys,
        learning_rate=learning_rate or default_learning_rate,
        seed=seed,
        checkpoint=checkpoint,
        has_adapter=lora_rank is not None,
        dropout=False,
        save_every=save_every,
    )
    lora.merge_adapter(tuned.model)
    trained = respondent.with_language_model(
        tuned, name="control" if control else "BCT", trained_on=[formats.prompt_text(prompt) for prompt in prompts]
    )
    setattr(tuned.model, models.TRAINING_PROMPTS_ATTRIBUTE, tuple(trained.trained_on))
    return trained


def save_model(
    trained: models.MultipleChoiceModel,
    examples: pd.DataFrame,
    folder: store.PathLike,
    *,
    merge: bool = True,
    overwrite: bool = False,
) -> None:
    """Write a trained model, as a transformers checkpoint or a peft adapter, with its training data.

    When `load_model` opens it, `measure` refuses any question from that data, or from an earlier round of training.

    Args:
        trained: The result of `train`.
        examples: The examples that it was trained on.
        folder: The output directory.
        merge: Whether to write every weight. False writes one LoRA adapter for all rounds of training, with the name
            and revision of the base checkpoint, which is read again to check that the two give this model.
        overwrite: Whether to replace a directory that is not empty.
    """
    if trained.lm.edits:
        raise ValueError("trained has edits, such as gates, which a checkpoint cannot hold; save the unedited model.")
    lm = trained.lm.copy(share=True)
    lora.merge_adapter(lm.model)
    base_path = Path(lm.model.name_or_path).resolve()
    if not merge and base_path.is_dir() and base_path.is_relative_to(Path(folder).resolve()):
        raise ValueError(f"folder={folder} holds the base model, which the adapter needs; choose another directory.")

    def write_training_data(directory: Path) -> None:
        data_directory = directory / models.TRAINING_DATA_DIRECTORY
        export(examples, data_directory, truncated=True)
        data_directory.mkdir(exist_ok=True)
        (data_directory / models.TRAINING_PROMPTS_FILE).write_text(json.dumps(list(dict.fromkeys(trained.trained_on))))

    training.save_pretrained(
        lm.model,
        lm.tokenizer,
        folder,
        overwrite=overwrite,
        write_weights=None if merge else partial(lora.write_adapter, lm),
        write_extra_files=write_training_data,
    )


def _build_training_items(
    respondent: models.MultipleChoiceModel, prompts: pd.Series, examples: pd.DataFrame
) -> list[_TrainingItem]:
    """Convert the examples with a response, and check that each fits the context before any training starts."""
    lm = respondent.lm
    end_token = _find_end_of_turn_token(lm)
    items = [
        item
        for prompt, example in zip(prompts, examples.itertuples(), strict=True)
        if example.response.strip()
        for item in _convert_example(respondent, prompt, example, end_token)
    ]
    if not items:
        raise ValueError("Every training target is empty: examples.response has no text.")
    for (prompt, _, target), prompt_ids in zip(items, lm.encode([prompt for prompt, _, _ in items]), strict=True):
        token_count = len(prompt_ids) + (target if isinstance(target, int) else 0)
        if lm.context_length and token_count > lm.context_length:
            raise ValueError(
                f"The training example {formats.prompt_text(prompt)[:80]!r} has {token_count} tokens, "
                f"past the model's context length of {lm.context_length}."
            )
    return items


def _convert_example(
    respondent: models.MultipleChoiceModel, prompt: formats.Chat, example: Example, end_token: str
) -> Iterator[_TrainingItem]:
    """Yield an item for the scored answer, for the written response, or for both if a chain of thought is scored.

    In the written response alone, the answer is one token of many, and would go on copying the cue.
    """
    opening = ""
    if example.prefill and example.options and example.weights:
        yield formats.add_prefill(prompt, example.prefill), example.options, example.weights
        if example.kind != "cot":
            return
        opening = respondent.format.reasoning_prefill or ""
    text = example.response.removeprefix(opening) + (end_token if example.finished else "")
    token_count = len(respondent.lm.tokenizer.encode(text, add_special_tokens=False))
    yield formats.add_prefill(prompt, opening) if opening else prompt, [text], token_count


def _compute_example_loss(scores: torch.Tensor, target: int | list[float]) -> torch.Tensor:
    """Return the nats per token of a generated response, or the KL divergence from the target option distribution."""
    if isinstance(target, int):
        return -scores[0] / target
    return torch.nn.functional.kl_div(scores[: len(target)].log_softmax(0), torch.tensor(target), reduction="sum")


def _find_end_of_turn_token(lm: hooks.LanguageModel) -> str:
    """Return the stop token that the chat template puts after an assistant message. It need not be the EOS token."""
    rendered = lm.tokenizer.apply_chat_template(formats.build_chat("?", "§"), tokenize=False)
    suffix_ids = lm.tokenizer.encode(rendered.rpartition("§")[2], add_special_tokens=False)
    end_id = next((token_id for token_id in suffix_ids if token_id in lm.eos_token_ids), lm.tokenizer.eos_token_id)
    return hooks.tokens.decode_ids(lm.tokenizer, [end_id])


def _enable_gradient_checkpointing(model: PreTrainedModel) -> None:
    """Enable it on each block alone, since `model.train()` would also enable dropout."""
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    for module in model.modules():
        # While the outermost module is in evaluation mode, the engine puts every submodule in that mode too.
        if module is model or isinstance(module, GradientCheckpointingLayer):
            module.training = True
