"""Forward passes under hooks. This is the only module that attaches hooks, and it always removes them."""

import inspect
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from itertools import takewhile
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import Cache, PreTrainedModel

from kit.hooks.attention import AttentionFunction, AttentionWrapper, use_attention_wrappers
from kit.hooks.batching import Batch
from kit.hooks.editing import Editor
from kit.hooks.plan import Indices, Plan
from kit.hooks.scope import Scope
from kit.hooks.sites import Columns, Site
from kit.hooks.tokens import build_non_finite_error

type Transform = Callable[[Tensor], Tensor]

# Skipping fewer duplicate tokens than these would not pay for the hooks.
MIN_DUPLICATE_COUNT = 16
_MIN_DUPLICATE_FRACTION = 0.15

# Hooks act only for the runner that attached them, so an edit may itself call the model.
_active_runner: ContextVar[object] = ContextVar("active_runner", default=None)


class _StopForward(Exception):
    """Unwinds the forward pass once every site has been read."""


class Runner(Scope):
    """Runs a model under a plan's edits. Their hooks are attached for the length of a `with` block.

    A `pad_token_id` replaces the config's meanwhile, since a decoder with a classification head needs one for a batch.
    """

    def __init__(self, model: PreTrainedModel, plan: Plan, pad_token_id: int | None = None) -> None:
        super().__init__()
        self.model, self.plan, self.pad_token_id = model, plan, pad_token_id
        self.device = get_input_device(model)
        self.editor = Editor(plan, self.device)
        self._cache_keyword = get_cache_keyword(model) or "cache"
        self._required_sites: set[str] = set()
        self._pending_sites: set[str] = set()  # required sites whose hooks have yet to fire in this pass
        self._attention_wrappers: list[AttentionWrapper] = []
        self._input_shape = torch.Size()
        self._needs_gradients = torch.is_grad_enabled()

    def __enter__(self) -> Self:
        self._required_sites.clear()
        self._attention_wrappers.clear()
        if self.pad_token_id is not None:
            self.override_attribute(self.model.config, "pad_token_id", self.pad_token_id)
        if not self.model.training:
            self.disable_dropout(self.model)
        else:
            # The backward pass would recompute a checkpointed block without its edits, so edited blocks opt out.
            for block in self._list_edited_blocks():
                self.override_attribute(block, "gradient_checkpointing", False)
        for edit_index, resolved in enumerate(self.plan.edits):
            for site in resolved.sites:
                self.attach_hook(site, partial(self._apply_edit, edit_index, site), required=site.is_module_path)
        return self

    def attach_hook(self, site: Site, transform: Transform, *, required: bool = True, prepend: bool = False) -> None:
        """Replace the tensor at `site` with its `transform`, after earlier hooks or with `prepend` before them.

        A `required` hook must fire.
        """
        if site.columns:
            transform = partial(_transform_columns, site.columns, transform)
        if site.skip_target:
            transform = self._extend_to_skip_connection(site.name, site.skip_target, transform)
        if site.is_pattern:
            self.wrap_attention(partial(attend_with_pattern, parent=site.module))

        def apply_transform(value: Any) -> Any:
            if _active_runner.get() is not self:
                return value
            if not isinstance(value, Tensor):
                raise ValueError(f"{site.name} gives {type(value).__name__}, not a tensor; choose a module inside it.")
            self._pending_sites.discard(site.name)
            return transform(value)

        def transform_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Any:
            if kwargs is None or _active_runner.get() is not self:  # another thread can see it half registered
                return None
            if args:
                return (apply_transform(args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": apply_transform(kwargs.get("hidden_states"))}

        def transform_output(module: nn.Module, args: object, output: object) -> object:
            if not isinstance(output, tuple | list):
                return apply_transform(output)
            outputs, index = list(output), 1 if site.is_pattern else 0
            outputs[index] = apply_transform(outputs[index])
            return getattr(output, "_make", type(output))(outputs)

        hook = transform_input if site.is_input else transform_output
        self.register_hook(site.module, hook, is_input=site.is_input, prepend=prepend)
        if required:
            self._required_sites.add(site.name)

    def wrap_module(self, module: nn.Module, transform_input: Transform, transform_output: Transform) -> None:
        """Attach hooks to both the input and the output of a module, inside those that are already there."""
        self.attach_hook(Site(type(module).__name__, module, is_input=True), transform_input)
        self.attach_hook(Site(type(module).__name__, module), transform_output, prepend=True)

    def wrap_attention(self, wrapper: AttentionWrapper) -> None:
        """Pass every call to the attention function through `wrapper`, outside of the earlier wrappers."""
        self._attention_wrappers.append(wrapper)

    def run_model(self, inputs: Mapping[str, Tensor], token_indices: Indices, cache: Cache | None = None) -> Tensor:
        """Return the logits of one forward pass. A 4-D mask is boolean, and `cache` must grow by the input."""
        self.editor.select_tokens(token_indices)
        self._pending_sites = set(self._required_sites)
        self._input_shape = inputs["input_ids"].shape
        arguments: dict[str, object] = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        if isinstance(mask := arguments["attention_mask"], Tensor) and mask.ndim == 4:
            bias = torch.full_like(mask, torch.finfo(self.model.dtype).min, dtype=self.model.dtype)
            arguments["attention_mask"] = bias.masked_fill_(mask, 0)
        if not self.plan.capabilities.takes_position_ids:
            arguments.pop("position_ids", None)
        if cache is not None:
            arguments |= {"use_cache": True, self._cache_keyword: cache}
            expected_length = cache.get_seq_length() + self._input_shape[1]
        elif "position_ids" in inputs:  # a language model; classifiers take neither argument
            arguments["use_cache"] = False

        context_token = _active_runner.set(self)
        try:
            # The fused attention kernels have no forward-mode derivative.
            kernel = sdpa_kernel(SDPBackend.MATH) if forward_ad._current_level >= 0 else nullcontext()
            with kernel, use_attention_wrappers(self._attention_wrappers):
                logits: Tensor = self.model(**arguments).logits
        finally:
            _active_runner.reset(context_token)
        if self._pending_sites:
            raise ValueError(f"The model never ran {', '.join(sorted(self._pending_sites))}; choose a module it calls.")
        if cache is not None and cache.get_seq_length() != expected_length:
            raise RuntimeError(
                f"{type(self.model).__name__} did not use the KV cache passed as {self._cache_keyword}=: "
                f"it holds {cache.get_seq_length()} tokens, expected {expected_length}. The text would be wrong."
            )
        return logits

    def read_activations(
        self, batch: Batch, sites: Sequence[Site], slots: Indices, final_modules: Sequence[nn.Module]
    ) -> dict[str, Tensor]:
        """Return the activations at `slots` by site. Stop at the last site; `final_modules` skip other slots."""
        activations: dict[str, Tensor] = {}
        index = torch.from_numpy(slots).to(self.device)
        finite_flags = []

        def record_site(site: Site, values: Tensor) -> Tensor:
            by_slot = self._flatten_slots(site, values)
            finite_flags.append(compute_finite_flags(by_slot))
            activations[site.name] = by_slot[index.to(values.device)].cpu().float()
            if len(activations) == len(sites) and not self._pending_sites:
                raise _StopForward
            return values

        with closing(self), self, suppress(_StopForward):
            for site in sites:
                self.attach_hook(site, partial(record_site, site))
            for module in final_modules:
                self.wrap_module(module, partial(_gather_slots, index), partial(self._scatter_slots, index))
            self.run_model(batch.inputs, batch.token_indices)
        self.check_finite(batch, finite_flags, lambda alone: self.read_activations(alone, sites, slots[:1] * 0, []))
        return activations

    def compute_logits(self, batch: Batch, slots: Indices, cache: Cache | None = None) -> Tensor:
        """Return a language model's logits [slots, vocabulary]. The unembedding runs on these slots alone."""
        index = torch.from_numpy(slots).to(self.device)
        gather_slots = partial(_gather_slots, index)
        head = self.model.get_output_embeddings() if self.plan.capabilities.selects_logits else None
        edited_modules = {site.module for site in self.plan.edited_sites if not site.is_input}
        can_skip_tokens = self.plan.tokenwise_modules and not torch.is_grad_enabled()
        finite_flags = []

        def select_head_input(activations: Tensor) -> Tensor:
            finite_flags.append(compute_finite_flags(activations.flatten(0, 1)))
            return gather_slots(activations)

        with closing(self), self:
            if can_skip_tokens and len(batch.token_indices) > MIN_DUPLICATE_COUNT:
                last_modules = self.plan.registry.get_last_modules(self.plan.edited_sites) if cache is None else []
                for module in last_modules:
                    self.wrap_module(module, gather_slots, partial(self._scatter_slots, index))
                self._deduplicate_stages(batch, last_modules)
            if head is None or edited_modules.intersection(head.modules()):
                logits = gather_slots(self.run_model(batch.inputs, batch.token_indices, cache))[0]
            else:  # selecting at the head's input preserves what the model does afterwards, such as soft-capping
                self.attach_hook(Site(type(head).__name__, head, is_input=True), select_head_input)
                logits = self.run_model(batch.inputs, batch.token_indices, cache)[0]
        has_finite_maximum = logits.detach().amax(-1).isfinite().cpu()  # -inf is valid for a token that is ruled out
        all_true = torch.ones(len(batch.token_indices), dtype=torch.bool)
        finite_flags.append(all_true.index_put((torch.from_numpy(slots),), has_finite_maximum))
        self.check_finite(
            batch, finite_flags, lambda alone: self.compute_logits(alone, np.arange(len(alone.token_indices)))
        )
        return logits

    def check_finite(self, batch: Batch, finite_flags: list[Tensor], rerun: Callable[[Batch], object]) -> None:
        """Raise an error unless all `finite_flags`, each [slots], are true at every token of the batch's sequences.

        NaN crosses an attention mask, since 0 × NaN is NaN. To name the row that causes it, the affected sequences
        are passed one at a time to `rerun`, which must end in this check.
        """
        is_finite = torch.stack([flags.to(self.device) for flags in finite_flags]).all(0).cpu()
        if is_finite.all():
            return
        affected = [sequence for sequence, path in sorted(batch.slots.items()) if not is_finite[path].all()]
        for sequence in affected:
            path = batch.slots[sequence]
            if len(path) == len(batch.token_indices):
                raise build_non_finite_error(self.plan.prompt_indices[sequence], "activations")
            inputs = {name: tensor.flatten()[path][None] for name, tensor in batch.inputs.items()}
            inputs["attention_mask"] = torch.ones(1, len(path), dtype=torch.long)
            rerun(Batch(inputs, batch.token_indices[path], {sequence: np.arange(len(path))}))
        if rows := sorted({self.plan.prompt_indices[sequence] for sequence in affected}):
            raise ValueError(
                f"The activations of rows {rows} are not finite in one batch, though each row's are when run alone; "
                "load the model with dtype='float32' or batch_tokens=1, and check any random edit."
            )

    def _list_edited_blocks(self) -> list[nn.Module]:
        """Return the modules that support gradient checkpointing and contain an edited site."""
        edited_modules = {site.module for site in self.plan.edited_sites}
        blocks = (module for module in self.model.modules() if hasattr(module, "gradient_checkpointing"))
        return [block for block in blocks if not edited_modules.isdisjoint(block.modules())] if edited_modules else []

    def _deduplicate_stages(self, batch: Batch, excluded: Sequence[nn.Module]) -> None:
        """Run each token-wise module once for the slots that have the same prefix and the same edits upstream of it."""
        keys = batch.inputs["input_ids"].flatten().numpy()
        for edits, modules in self.plan.list_stages():
            keys = self.plan.refine_keys(keys, batch.token_indices, edits)
            modules = [module for module in modules if module not in excluded]
            if not Deduplicator(modules).select_prefixes(self, batch.compute_prefix_ids(keys.tolist())):
                break  # a later stage has no more duplicates

    def _scatter_slots(self, slots: Tensor, outputs: Tensor) -> Tensor:
        """Undo `_gather_slots`, with zeros in the other slots."""
        padded = outputs.new_zeros(*self._input_shape, outputs.shape[-1])
        padded.flatten(0, 1)[slots.to(outputs.device)] = outputs[0]
        return padded

    def _extend_to_skip_connection(self, name: str, target: nn.Module, transform: Transform) -> Transform:
        """Return `transform` such that the change that it makes is also added to the output of `target`."""
        changes: dict[int, Tensor] = {}  # by thread, since `apply_edits` acts in all of them

        def record_change(stream: Tensor) -> Tensor:
            if (transformed := transform(stream)) is not stream:
                changes[threading.get_ident()] = transformed - stream
            return transformed

        def add_change(output: Tensor) -> Tensor:
            change = changes.pop(threading.get_ident(), None)
            return output if change is None else output + change.to(output).view_as(output)

        self.attach_hook(Site(name, target), add_change, required=False, prepend=True)
        return record_change

    def _flatten_slots(self, site: Site, activations: Tensor) -> Tensor:
        """Reshape [rows, width, ...] or [slots, d] to [slots, d], or to [slots, heads, ...] at a site with heads."""
        if site.is_pattern:
            if activations.shape[2] != activations.shape[3]:
                raise ValueError(f"{site.name} has shape {list(activations.shape)}: its keys are not the tokens.")
            activations = activations.transpose(1, 2)
        slot_count = self._input_shape.numel()
        is_per_token = (
            len(activations) == slot_count if activations.ndim == 2 else activations.shape[:2] == self._input_shape
        )
        if not is_per_token:
            raise ValueError(f"{site.name} has shape {list(activations.shape)}, which is not [batch, position, ...].")
        return activations.reshape((slot_count, site.head_count, -1) if site.head_count else (slot_count, -1))

    def _apply_edit(self, edit_index: int, site: Site, activations: Tensor) -> Tensor:
        if self._needs_gradients and _is_inside_checkpoint():
            raise ValueError(
                f"{site.name} is edited inside torch's activation checkpointing, whose recomputation would lack the "
                "edit; remove it, and use model.activation_checkpointing_enable()."
            )
        return self.editor.apply_edit(edit_index, site, self._flatten_slots(site, activations)).reshape(
            activations.shape
        )


class Deduplicator:
    """Runs `modules`, by default those upstream of every edit, once for each distinct prefix and not for each slot."""

    def __init__(self, modules: Sequence[nn.Module] | None = None) -> None:
        self._modules = modules
        self._indices: tuple[Tensor, ...] = ()  # the distinct slots, and by slot an index into those
        self._input_shape: Sequence[int] = ()  # empty until the hooks are attached

    def select_prefixes(self, runner: Runner, prefix_ids: Indices) -> bool:
        """Set the next pass's prefix ids [rows, width], and return whether enough of them are duplicates."""
        _, distinct_slots, inverse = np.unique(prefix_ids.ravel(), return_index=True, return_inverse=True)
        duplicate_count = prefix_ids.size - len(distinct_slots)
        if duplicate_count < max(MIN_DUPLICATE_COUNT, _MIN_DUPLICATE_FRACTION * prefix_ids.size):
            self._indices = ()
            return False
        modules = runner.plan.upstream_modules if self._modules is None else self._modules
        for module in () if self._input_shape else modules:
            runner.wrap_module(module, self._gather_inputs, self._scatter_outputs)
        uploaded = torch.from_numpy(np.concatenate([distinct_slots, inverse])).to(runner.device)
        self._indices = uploaded.split([len(distinct_slots), len(inverse)])
        self._input_shape = prefix_ids.shape
        return True

    def _gather_inputs(self, inputs: Tensor) -> Tensor:
        return _gather_slots(self._indices[0], inputs) if self._indices else inputs

    def _scatter_outputs(self, outputs: Tensor) -> Tensor:
        if not self._indices:
            return outputs
        return outputs[0].index_select(0, self._indices[1].to(outputs.device)).unflatten(0, self._input_shape)


def attend_with_pattern(
    attend: AttentionFunction,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: object,
    parent: nn.Module | None = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor | None]:
    """Wrap sdpa so that it returns its pattern as eager attention does, for all modules or those inside `parent`.

    The pattern is the output for one-hot values, so it has whatever mask, scale and bias the model applies.
    """
    output, pattern = attend(module, query, key, value, *args, **kwargs)
    is_sdpa = getattr(getattr(module, "config", None), "_attn_implementation", None) == "sdpa"
    if pattern is None and is_sdpa and (parent is None or module in parent.modules()):
        one_hot = torch.eye(key.shape[2], dtype=value.dtype, device=value.device).expand(*value.shape[:3], -1)
        pattern = attend(module, query, key, one_hot, *args, **kwargs)[0].transpose(1, 2)
    return output, pattern


def compute_finite_flags(values: Tensor) -> Tensor:
    """Return whether each entry of `values` [n, ...] is free of NaN and infinity, as [n]."""
    return values.detach().flatten(1).abs().amax(1).isfinite()


def _is_inside_checkpoint() -> bool:
    """Return whether `torch.utils.checkpoint` is on the call stack between `Runner.run_model` and the caller."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    model_frames = takewhile(lambda frame: frame.f_code is not Runner.run_model.__code__, frames)
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame in model_frames)


def _transform_columns(columns: Columns, transform: Transform, fused: Tensor) -> Tensor:
    fused = fused.clone()
    part = columns.select(fused)
    part.copy_(transform(part.clone()))
    return fused


def _gather_slots(slots: Tensor, activations: Tensor) -> Tensor:
    """Reduce [rows, width, d] to [1, slots, d], as input for a module that acts token by token."""
    return activations.flatten(0, 1)[slots.to(activations.device)][None]


def get_input_device(model: PreTrainedModel) -> torch.device:
    """Return the model's device, or the CPU if its weights are offloaded; accelerate then moves the inputs."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def get_cache_keyword(model: PreTrainedModel) -> str | None:
    """Return the parameter of `forward` that takes a KV cache. Under any other name, `**kwargs` would discard it."""
    parameters = inspect.signature(type(model).forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in parameters), None)


@contextmanager
def use_inference_mode(model: nn.Module) -> Iterator[None]:
    """Disable gradients and dropout, and restore the model's training flags afterwards."""
    with closing(Scope()) as scope, scope, torch.no_grad():
        scope.disable_dropout(model)
        yield
