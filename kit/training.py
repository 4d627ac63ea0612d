"""The training loop, fine-tuning and model saving that every study shares."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

import torch
from torch import Tensor, nn

from kit import cache, hashing, memory, store
from kit.progress import clear_widgets_on_exit, create_progress_bar

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

__all__ = ["train"]

_FORMAT = 1
_OPTIMIZER_FIELDS = ("step", "exp_avg", "exp_avg_sq")

type Loss = Tensor | Iterable[Tensor]  # a scalar, or scalars that sum to the loss


class TrainingOptions(TypedDict, total=False):
    """The arguments of `train` that `finetune` passes on."""

    warmup: float
    decay: bool
    save_every: float
    after: Callable[[int], None]
    legacy_keys: Callable[[], Iterable[object]]


def train(
    tensors: Mapping[str, Tensor],
    loss: Callable[[int], Loss],
    *,
    steps: int,
    learning_rate: float,
    warmup: float = 0.05,
    decay: bool = True,
    seed: int = 0,
    checkpoint: store.PathLike | None = None,
    key: object = None,
    save_every: float = 120,
    after: Callable[[int], None] | None = None,
    rollback: bool = True,
    replace_corrupt: bool = False,
    model_description: store.JSONObject | None = None,
    legacy_keys: Callable[[], Iterable[object]] = tuple,
) -> list[float]:
    """Minimise `loss(step)` in place with AdamW, clipping the gradient's norm at 1.

    After an interruption, the same call gives the result of an uninterrupted run, and resumes if it has a checkpoint.

    Args:
        tensors: All training state, by name. Those that require gradients are optimised, and the rest are checkpointed.
        loss: Returns a scalar for a step number, and must select its data from that number alone. It may instead yield
            scalars, whose gradients are accumulated one at a time.
        steps: The number of updates.
        learning_rate: The peak learning rate.
        warmup: The fraction of the steps over which the learning rate increases linearly.
        decay: Whether the learning rate then decreases linearly to zero.
        seed: Seeds torch's generator, together with the step number.
        checkpoint: A file that is resumed from if it exists, and written periodically and at the end.
        key: JSON-serialisable values and tensors that also determine the run. A checkpoint with another key is refused.
        save_every: Seconds between checkpoints.
        after: Called with the step number after each update.
        rollback: Whether an interruption or an error restores `tensors` to their initial values, from a copy in host
            memory. Without it, repeat the call only with tensors that are initialised again.
        replace_corrupt: Whether a corrupt checkpoint restarts the run, in place of being an error.
        model_description: From `kit.hooks.fingerprint.describe_model`. A checkpoint of another model is refused.
        legacy_keys: Returns the keys under which an earlier release saved the same run, which are accepted too.

    Returns:
        The loss at each step.

    Example:
        >>> x = torch.zeros(1, requires_grad=True)
        >>> losses = kit.training.train({"x": x}, lambda step: (x - 3).square().sum(), steps=200, learning_rate=0.1)
        >>> round(x.item(), 1)
        3.0
    """
    parameters = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    tensor_bytes = sum(tensor.nbytes for tensor in tensors.values())
    state_bytes = 3 * sum(tensor.nbytes for tensor in parameters.values() if tensor.is_cpu)  # gradients and two moments
    memory.check_available_memory(
        state_bytes + (tensor_bytes if rollback else 0), "Training these weights", memory.TRAINING_ADVICE
    )
    optimizer = torch.optim.AdamW(parameters.values(), learning_rate, weight_decay=0, fused=True)
    optimizer.zero_grad()
    settings = [steps, learning_rate, warmup, decay, seed, list(tensors)]
    header = {"identity": hashing.compute_hash([key, *settings]), "model": model_description}
    history: list[float] = []
    stored: dict[str, Tensor] = {}
    if checkpoint and Path(checkpoint).exists():
        with suppress(FileNotFoundError, ValueError) if replace_corrupt else nullcontext():
            config, stored = _load_checkpoint(checkpoint)
    if stored:
        is_same_run = config["identity"] == header["identity"] or config["identity"] in (
            hashing.compute_hash([legacy_key, *settings]) for legacy_key in legacy_keys()
        )
        if not is_same_run:
            raise ValueError(f"checkpoint={checkpoint} was made with another model, data or settings; use a new path.")
        if difference := _find_model_difference(config.get("model"), model_description):
            raise ValueError(f"checkpoint={checkpoint} was made with another model ({difference}); use a new path.")
        history = config["history"]
    if checkpoint and len(history) < steps:
        cache.check_writable(Path(checkpoint), tensor_bytes)

    last_save_time = time.monotonic()
    with (
        _restore_on_error(tensors if rollback else {}, optimizer),
        create_progress_bar("Training", steps - len(history)) as bar,
        torch.random.fork_rng(),
        torch.enable_grad(),
    ):
        if stored:
            _restore_state(stored, tensors, optimizer)
            stored.clear()
        for step in range(len(history), steps):
            torch.manual_seed(int(hashing.compute_hash([seed, step])[:8], 16))
            optimizer.param_groups[0]["lr"] = learning_rate * _compute_lr_factor(step, steps, warmup, decay)
            history.append(_accumulate_gradients(loss(step)))
            if not nn.utils.clip_grad_norm_(parameters.values(), 1.0).isfinite():
                raise ValueError(f"Training diverged at step {step}; lower learning_rate={learning_rate}.")
            optimizer.step()
            optimizer.zero_grad()
            if after is not None:
                after(step)
            bar.update()

            is_last_step = step + 1 == steps
            if checkpoint and (is_last_step or time.monotonic() - last_save_time >= save_every):
                state = {**tensors, **({} if is_last_step else _collect_optimizer_state(parameters, optimizer))}
                config = header | {"history": history, "checksum": _compute_checksum(state)}
                store.save_tensors(checkpoint, "Training", _FORMAT, config, state)
                last_save_time = time.monotonic()
    return history


def finetune(
    model: nn.Module,
    compute_loss: Callable[[Sequence[int]], Loss],
    batches: Sequence[Sequence[int]],
    *,
    key: object,
    fingerprint: Callable[[], str | None],
    describe_model: Callable[[], store.JSONObject],
    learning_rate: float,
    seed: int,
    checkpoint: store.PathLike | None,
    has_adapter: bool = False,
    dropout: bool = True,
    extra_tensors: Mapping[str, Tensor] | None = None,
    **options: Unpack[TrainingOptions],
) -> None:
    """Train `model`, the caller's own copy, in place with `train`, and leave it in evaluation mode.

    Args:
        model: Every weight is trained, in float32, since small updates round to zero in half precision.
        compute_loss: Returns the loss on one of `batches`.
        batches: The row indices of each step.
        key: The data and the settings, as in `train`.
        fingerprint: Returns the original model's identity in the cache, or None if it has none.
        describe_model: Returns the original model's identity in a `checkpoint` that the caller names.
        learning_rate: As in `train`.
        seed: As in `train`.
        checkpoint: As in `train`. None selects a file in the cache, if the model has a fingerprint.
        has_adapter: Train only the weights that already require gradients, in their own precision.
        dropout: Whether to switch `model` to training mode.
        extra_tensors: Further state to train or checkpoint, such as codebooks.
        **options: Passed to `train`.
    """
    if not has_adapter:
        model.float().requires_grad_()
    if dropout:
        model.train()
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    schedule = [len(batches), learning_rate, options.get("warmup"), options.get("decay")]
    model_fingerprint = None if checkpoint else fingerprint()
    cache_path = cache.get_cache_path("training", model_fingerprint, key, schedule, seed) if model_fingerprint else None
    train(
        {**weights, **(extra_tensors or {})},
        lambda step: compute_loss(batches[step]),
        steps=len(batches),
        learning_rate=learning_rate,
        seed=seed,
        checkpoint=checkpoint or cache_path,
        key=key,
        rollback=False,
        replace_corrupt=not checkpoint,
        model_description=describe_model() if checkpoint else None,
        **options,
    )
    model.eval()


def check_trainable(module: nn.Module) -> None:
    """Raise `ValueError` if any weight of `module` is offloaded or quantised, since updates to it would be lost."""
    for name, weight in module.named_parameters():
        if weight.is_meta:
            raise ValueError(
                f"The weight {name} is offloaded, so it cannot be updated. Load the model on devices that hold all of "
                "it: with device='cpu' or a larger GPU, and without offloading in device_map."
            )
        is_quantized = weight.element_size() < 2 or not weight.is_floating_point() or type(weight.data) is not Tensor
        if is_quantized or getattr(module, "is_quantized", False):
            raise ValueError(
                f"{type(module).__name__} has quantised weights, which would round updates away. "
                "Load an unquantised checkpoint, without quantization_config."
            )


@clear_widgets_on_exit()
def save_pretrained(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    directory: store.PathLike,
    *,
    overwrite: bool,
    write_weights: Callable[[Path], None] | None = None,
    write_extra_files: Callable[[Path], None] = lambda directory: None,
) -> None:
    """Atomically write a model and its tokenizer, with any files that `write_extra_files` adds to their directory.

    `write_weights` replaces `model.save_pretrained`, to write another format than a transformers checkpoint.
    """
    with store.atomic_write(directory, overwrite=overwrite) as temporary_directory:
        (write_weights or model.save_pretrained)(temporary_directory)
        tokenizer.save_pretrained(temporary_directory)
        write_extra_files(temporary_directory)


def build_shuffled_batches(row_count: int, batch_size: int, epochs: float, seed: int) -> list[list[int]]:
    """Return the row indices of each step. Every epoch takes all rows in a new order."""
    if batch_size < 1 or epochs <= 0:
        raise ValueError(f"batch_size and epochs must be positive, got batch_size={batch_size}, epochs={epochs}.")
    generator = torch.Generator().manual_seed(seed)
    order = torch.cat([torch.randperm(row_count, generator=generator) for _ in range(math.ceil(epochs))])
    return [batch.tolist() for batch in order[: math.ceil(epochs * row_count)].split(batch_size)]


@contextmanager
def _restore_on_error(tensors: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """If the block raises, discard the gradients and restore the values that `tensors` have now."""
    initial_state = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    try:
        yield
    except BaseException:
        optimizer.zero_grad()
        _restore_state(initial_state, tensors, optimizer)
        raise


def _load_checkpoint(path: store.PathLike) -> tuple[store.JSONObject, dict[str, Tensor]]:
    config, state = store.load_tensors(path, "Training", _FORMAT)
    if config.get("checksum") not in (None, _compute_checksum(state)):
        raise ValueError(f"checkpoint={path} is corrupt: its tensors do not match its checksum. Delete it to restart.")
    return config, state


def _compute_checksum(state: Mapping[str, Tensor]) -> str:
    return hashing.hash_tensors(state[name].cpu() for name in sorted(state))


def _find_model_difference(stored: store.JSONObject | None, current: store.JSONObject | None) -> str | None:
    """Name what differs between two model descriptions. A setting that only one library version has is ignored."""
    if stored is None or current is None:
        return None
    for name, value in current["settings"].items():
        if stored["settings"].get(name, value) != value:
            return f"{name} was {stored['settings'][name]!r}, and is {value!r}"
    error = math.dist(stored["output"], current["output"])
    return "its output differs" if error > current["tolerance"] * math.hypot(*stored["output"]) else None


def _compute_lr_factor(step: int, steps: int, warmup: float, decay: bool) -> float:
    warmup_steps = math.ceil(warmup * steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return (steps - step) / (steps - warmup_steps) if decay else 1


def _accumulate_gradients(loss: Loss) -> float:
    """Backpropagate each term of `loss`, and return their sum."""
    total = 0.0
    for term in [loss] if isinstance(loss, Tensor) else loss:
        term.backward()
        total += term.item()
    return total


def _collect_optimizer_state(parameters: Mapping[str, Tensor], optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    return {
        f"{name}:{field}": value
        for name, parameter in parameters.items()
        for field, value in optimizer.state.get(parameter, {}).items()
    }


@torch.no_grad()
def _restore_state(
    stored: Mapping[str, Tensor], tensors: Mapping[str, Tensor], optimizer: torch.optim.Optimizer
) -> None:
    for name, tensor in tensors.items():
        tensor.copy_(stored[name])
        if f"{name}:step" in stored:
            optimizer.state[tensor] = {
                field: stored[f"{name}:{field}"].to(tensor.device) for field in _OPTIMIZER_FIELDS
            }
