"""`LanguageModel`: scoring, generation and gradients of a causal language model under edits."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Literal, overload

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kit.hooks.backend import Backend
from kit.hooks.base import HookedModel
from kit.hooks.batching import Batch, BatchPacker, build_padded_batch
from kit.hooks.capabilities import list_layer_values
from kit.hooks.edits import Add, Edits, Sites
from kit.hooks.generation import Generation, GenerationState, SamplingParams, Stop
from kit.hooks.plan import Plan
from kit.hooks.positions import At, split_by_row
from kit.hooks.runner import Runner, compute_finite_flags, use_inference_mode
from kit.hooks.scheduler import Scheduler
from kit.hooks.tokens import (
    EncodedPrompt,
    Options,
    Prompt,
    Prompts,
    RowError,
    build_non_finite_error,
    encode_options,
    encode_prompts,
    list_options,
    list_prompts,
    renumber_rows,
)
from kit.progress import create_progress_bar

type Objective = Callable[[Tensor], Tensor]


class LanguageModel(HookedModel):
    """A causal language model, as `kit.load` returns it.

    Args:
        backend: The transformers model with its tokenizer and sites.
        batch_tokens: The maximum number of tokens in one forward pass.
        edits: The standing edits, which every call applies before its own.

    Attributes:
        n_layers: The number of blocks.
        n_heads: The number of attention heads in a block, or 0 if the model has no attention.
        d_model: The width of the residual stream.
    """

    def __init__(self, backend: Backend, batch_tokens: int, edits: Edits = ()) -> None:
        super().__init__(backend, batch_tokens, edits)
        self.n_layers: int = backend.config.num_hidden_layers
        self.n_heads: int = list_layer_values(backend.config, "num_attention_heads")[0] or 0
        self.d_model: int = backend.config.hidden_size

    def __repr__(self) -> str:
        name = self.model.name_or_path or type(self.model).__name__
        edits = f", {len(self.edits)} standing edits" if self.edits else ""
        return f"LanguageModel({name}: {self.n_layers} blocks of width {self.d_model}{edits})"

    @property
    def eos_token_ids(self) -> set[int]:
        """The token ids that end a generation."""
        configured = self.model.generation_config.eos_token_id
        return {self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])} - {None}

    def copy(self, *, share: bool = False) -> "LanguageModel":
        """Return a copy without edits, which can be trained without changing this model.

        Args:
            share: Make the copy's weights frozen views of these, so that it takes no memory until it has an adapter.
        """
        return LanguageModel(self.backend.copy(share_weights=share), self.batch_tokens)

    def get_layer_at_depth(self, depth: float) -> int:
        """Return the number of blocks below a relative depth, rounded half up.

        Args:
            depth: A fraction of the blocks, from 0 (the embedding) to 1 (after the last block).

        Example:
            >>> lm.n_layers, lm.get_layer_at_depth(0.75)
            (30, 23)
        """
        if not 0 <= depth <= 1:
            raise ValueError(f"depth must be a fraction of the model's blocks, from 0 to 1, got {depth}.")
        return math.floor(round(depth * self.n_layers, 9) + 0.5)

    def get_blocks_between(self, depths: Sequence[float]) -> range:
        """Return the indices of the blocks between two relative depths. The range has at least one block.

        Args:
            depths: A pair (start, stop) with 0 <= start < stop <= 1, each rounded as by `get_layer_at_depth`.
        """
        if len(depths) != 2 or not 0 <= depths[0] < depths[1] <= 1:
            raise ValueError(f"depths must be a rising pair from 0 to 1, such as [0.6, 1.0], got {list(depths)}.")
        start = min(self.get_layer_at_depth(depths[0]), self.n_layers - 1)
        return range(start, max(self.get_layer_at_depth(depths[1]), start + 1))

    def encode(self, prompts: Prompts) -> list[list[int]]:
        """Return the token ids of each prompt. They can be passed back as prompts.

        Args:
            prompts: Texts, chats or lists of token ids.
        """
        return [prompt.ids for prompt in self._encode_inputs(prompts)]

    def score(self, prompts: Prompts, options: Options, *, edits: Edits = (), gradients: bool = False) -> Tensor:
        """Return the summed log-probability of each option as a continuation of each prompt.

        Args:
            prompts: Texts, chats or lists of token ids.
            options: One list of strings for all rows, or a list for each row, in which an option may be token ids.
            edits: Edits for this call.
            gradients: Keep the autograd graph, so that the scores can be trained on. The model stays in its mode.

        Returns:
            A float32 tensor [n, options] on the CPU. Rows with fewer options are padded with -inf.

        Example:
            >>> lm.score(["The capital of Italy is"], [" Paris", " Rome"]).argmax(dim=1)
            tensor([1])
        """
        encoded = self._encode_inputs(prompts)
        row_options = list_options(options, len(encoded))
        contexts, continuations = encode_options(self.tokenizer, encoded, row_options)
        cells = [(row, column) for row in range(len(encoded)) for column in range(len(row_options[row]))]
        targets = [continuations[row][column] for row, column in cells]  # by sequence, like `cells`
        plan = self._create_plan(
            contexts,
            edits,
            sequences=[contexts[row].ids + continuations[row][column][:-1] for row, column in cells],
            prompt_indices=[row for row, _ in cells],
            max_continuation_length=max(map(len, targets)),
        )
        if plan.capabilities.bidirectional and plan.max_continuation_length > 1:
            row, column = next(cell for cell, target in zip(cells, targets, strict=True) if len(target) > 1)
            reason = "this model's tokens depend on later ones, so each would be scored after seeing itself"
            raise RowError(row, f"option {column} has several tokens, and {reason}; score one token at a time.")
        scores = torch.full((len(contexts), max(map(len, row_options))), -torch.inf)
        mode = nullcontext() if gradients else use_inference_mode(self.model)
        with mode, create_progress_bar("Scoring", len(cells)) as progress_bar:
            for batch in self._build_batches(plan, plan.compute_prefix_keys()):
                slots = [path[-len(targets[sequence]) :] for sequence, path in batch.slots.items()]
                distinct_slots, inverse = np.unique(np.concatenate(slots), return_inverse=True)
                logits = Runner(self.model, plan).compute_logits(batch, distinct_slots).float()
                target_ids = torch.tensor([token_id for sequence in batch.slots for token_id in targets[sequence]])
                logprobs = logits.log_softmax(-1)[torch.from_numpy(inverse), target_ids].cpu()  # [target tokens]
                for sequence, token_logprobs in zip(batch.slots, logprobs.split(list(map(len, slots))), strict=True):
                    scores[cells[sequence]] = token_logprobs.sum()
                progress_bar.update(len(slots))
        return scores

    @overload
    def generate(
        self, prompts: Prompts, max_new_tokens: int = ..., *, edits: Edits = ..., temperature: float = ...,
        top_k: int | None = ..., top_p: float | None = ..., seed: int | Sequence[int] = ..., stop: Stop = ...,
        details: Literal[False] = ..., each: Callable[[int, Generation], None] | None = ...,
    ) -> list[str]: ...  # fmt: skip
    @overload
    def generate(
        self, prompts: Prompts, max_new_tokens: int = ..., *, edits: Edits = ..., temperature: float = ...,
        top_k: int | None = ..., top_p: float | None = ..., seed: int | Sequence[int] = ..., stop: Stop = ...,
        details: Literal[True], each: Callable[[int, Generation], None] | None = ...,
    ) -> list[Generation]: ...  # fmt: skip
    def generate(
        self,
        prompts: Prompts,
        max_new_tokens: int = 20,
        *,
        edits: Edits = (),
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] = 0,
        stop: Stop = None,
        details: bool = False,
        each: Callable[[int, Generation], None] | None = None,
    ) -> list[str] | list[Generation]:
        """Continue each prompt. The first new token is predicted at its last position, so an edit at -1 steers it.

        Args:
            prompts: Texts, chats or lists of token ids.
            max_new_tokens: The maximum number of tokens to generate for each prompt.
            edits: Edits for this call.
            temperature: The sampling temperature. 0 is greedy decoding.
            top_k: Sample only from this many of the likeliest tokens.
            top_p: Sample only from the likeliest tokens that make up this much probability.
            seed: One seed, which is combined with each row's index, or a list with a seed for each row.
            stop: What ends a row early: a string, several strings, a function of the text so far, or a list with a
                function or None for each row.
            details: Return a `Generation` for each prompt, with the token ids and the finish reason.
            each: A function that is called as `each(row, generation)` as soon as a row finishes.

        Returns:
            The new text for each prompt, or a `Generation` for each if `details` is set.

        Example:
            >>> lm.generate(["The capital of France is"], 1)
            [' Paris']
        """
        params = SamplingParams(max_new_tokens, temperature, top_k, top_p, seed, stop)
        encoded = self._encode_inputs(prompts)
        for row, prompt in enumerate(encoded):
            self._check_context_length(row, len(prompt.ids), max_new_tokens)
        plan = self._create_plan(encoded, edits, decoding=True, max_continuation_length=max_new_tokens)
        token_count = len(encoded) * max_new_tokens
        with use_inference_mode(self.model), create_progress_bar("Generating", token_count) as progress_bar:
            state = GenerationState(plan, params, self.eos_token_ids, progress_bar, on_finish=each)
            Scheduler(self.model, state, self._create_packer(plan)).run()
        results = [state.results[row] for row in range(len(encoded))]
        return results if details else [result.text for result in results]

    def forward(self, prompts: Prompts, *, edits: Edits = ()) -> Tensor:
        """Return the logits of all prompts, padded on the right, with gradients.

        Args:
            prompts: Texts, chats or lists of token ids.
            edits: Edits for this call.

        Returns:
            The logits [n, tokens, vocabulary], on the model's device.
        """
        plan = self._create_plan(self._encode_inputs(prompts), edits)
        rows = range(len(plan.sequences))
        if not plan.capabilities.can_batch(max(map(len, plan.sequences))):
            return pad_sequence([self._forward_rows(plan, [row])[0] for row in rows], batch_first=True)
        return self._forward_rows(plan, rows)

    @overload
    def compute_gradients(  # type: ignore[overload-overlap]  # a str is also a Sequence[str]
        self, prompts: Prompts, site: str, objective: Objective, at: At = ..., *,
        options: Options | None = ..., shared: bool = ..., edits: Edits = ..., batch_size: int = ...,
    ) -> Tensor: ...  # fmt: skip
    @overload
    def compute_gradients(
        self, prompts: Prompts, site: Sequence[str], objective: Objective, at: At = ..., *,
        options: Options | None = ..., shared: bool = ..., edits: Edits = ..., batch_size: int = ...,
    ) -> dict[str, Tensor]: ...  # fmt: skip
    def compute_gradients(
        self,
        prompts: Prompts,
        site: Sites,
        objective: Objective,
        at: At = None,
        *,
        options: Options | None = None,
        shared: bool = False,
        edits: Edits = (),
        batch_size: int = 16,
    ) -> Tensor | dict[str, Tensor]:
        """Return the gradient of an objective with respect to a vector added at a site, after all edits.

        Args:
            prompts: Texts, chats or lists of token ids.
            site: A site's name, or several names.
            objective: With `options`, it maps the `score` of a batch [rows, options] to one value per row [rows].
                Without, it maps the `forward` logits of all prompts [n, tokens, vocabulary] to a scalar.
            at: The positions, by default the last. A row's gradient is summed over its positions.
            options: The continuations to score, as in `score`.
            shared: Add one vector to all rows, so that the gradient is summed over rows too.
            edits: Edits for this call.
            batch_size: With `options`, the number of prompts in one backward pass. An edit that has an entry for
                each row needs all prompts in one pass.

        Returns:
            A float32 tensor [n, d] on the CPU, or [n, heads, d_head] at a site with heads; without n if `shared`.
            Several sites give a dict by name. Their sum is the gradient of one vector added at all of them.

        Example:
            >>> compute_margin = lambda scores: scores[:, 0] - scores[:, 1]
            >>> site, options = "blocks.20.attn.hook_z", [" Paris", " Rome"]
            >>> lm.compute_gradients(["The Louvre is in"], site, compute_margin, options=options).shape
            torch.Size([1, 9, 64])
        """
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}.")
        rows = list_prompts(prompts)
        selectors = split_by_row(-1 if at is None else at, len(rows))
        row_options = [] if options is None else list_options(options, len(rows))
        edited = self.with_edits(edits)
        batch_size = batch_size if row_options else len(rows)
        unedited = LanguageModel(self.backend, self.batch_tokens)
        templates = unedited.read([[0]], [site] if isinstance(site, str) else site)  # by site, [1, ...]

        batch_gradients = []
        for start in range(0, len(rows), batch_size):
            batch = slice(start, start + batch_size)
            shape = () if shared else (len(rows[batch]),)
            perturbations = [torch.zeros(shape + x.shape[1:], requires_grad=True) for x in templates.values()]
            batch_at = selectors[batch]
            additions = [Add(name, zeros, at=batch_at) for name, zeros in zip(templates, perturbations, strict=True)]
            with renumber_rows(range(start, len(rows))), use_inference_mode(self.model), torch.enable_grad():
                value = edited.with_edits(additions)._evaluate_objective(objective, rows[batch], row_options[batch])
                batch_gradients.append(torch.autograd.grad(value, perturbations))
        gradients = {
            name: torch.stack(by_batch).sum(0) if shared else torch.cat(by_batch)
            for name, by_batch in zip(templates, zip(*batch_gradients, strict=True), strict=True)
        }
        is_finite = compute_finite_flags(
            torch.cat([x.reshape(1 if shared else len(rows), -1) for x in gradients.values()], 1)
        )
        if not is_finite.all():
            if shared or self.batch_tokens > 1:  # NaN crosses attention masks, so find its source with unpacked rows
                edited.batch_tokens = 1
                edited.compute_gradients(
                    rows, site, objective, selectors, options=row_options or None, batch_size=batch_size
                )
            raise build_non_finite_error(int(is_finite.int().argmin()), "gradients of `objective`")
        return gradients[site] if isinstance(site, str) else gradients

    def _forward_rows(self, plan: Plan, rows: Sequence[int]) -> Tensor:
        batch = build_padded_batch(plan, rows)
        logits = Runner(self.model, plan).compute_logits(batch, np.arange(len(batch.token_indices)))
        return logits.unflatten(0, batch.inputs["input_ids"].shape)

    def _evaluate_objective(self, objective: Objective, prompts: list[Prompt], options: Options) -> Tensor:
        """Return the objective of the scores of `options`, summed over rows, or of the logits if there are none."""
        value = objective(self.score(prompts, options, gradients=True) if options else self.forward(prompts))
        expected_shape = [len(prompts)] if options else []
        if list(value.shape) != expected_shape:
            raise ValueError(f"objective must return shape {expected_shape}, got {list(value.shape)}.")
        return value.sum()

    def _encode_inputs(self, inputs: Prompts) -> list[EncodedPrompt]:
        return encode_prompts(self.tokenizer, inputs)

    def _build_batches(self, plan: Plan, prefix_keys: dict[int, list[int]]) -> Iterator[Batch]:
        return self._create_packer(plan).build_batches(plan.sequences, plan.starts, prefix_keys)

    def _create_packer(self, plan: Plan) -> BatchPacker:
        return BatchPacker(self.batch_tokens, plan.capabilities, self.d_model)
