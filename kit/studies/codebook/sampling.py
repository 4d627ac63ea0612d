"""Sample completions under several steering conditions in one batch: codes, edits and prompt prefixes."""

import copy
import dataclasses
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from kit import hooks
from kit.hooks.capabilities import ModelCapabilities
from kit.hooks.plan import UNEDITED, Plan
from kit.hooks.tokens import EncodedPrompt, convert_to_list, decode_continuation, encode_prompts
from kit.studies.codebook.corpus import with_start
from kit.studies.codebook.interventions import Intervention
from kit.studies.codebook.model import CodebookModel
from kit.studies.codebook.patterns import find_matches

type Method = Intervention | hooks.Edit | str  # a string is a prompt prefix
type Condition = Method | Sequence[Method] | None


class _Row[Label](NamedTuple):
    """One sequence of the batch."""

    label: Label
    interventions: list[Intervention]
    plan: Plan  # its condition's prompts, prefix included, and the edits on them
    prompt_index: int
    draw_index: int  # equal for the same prompt and sample number in every condition


def sample[Label: Hashable](
    model: hooks.LanguageModel,
    prompts: Sequence[str],
    conditions: Mapping[Label, Condition],
    *,
    until: Mapping[Label, str] | None = None,
    afterwards: Mapping[Label, Condition] | None = None,
    paired: bool | None = None,
    n_samples: int = 10,
    max_new_tokens: int = 200,
    temperature: float = 1.0,
    seed: int | Mapping[Label, int] = 0,
) -> pd.DataFrame:
    """Sample completions for every condition and prompt, in one batch.

    Args:
        model: The model to steer. It needs codebooks only for interventions.
        prompts: The openings of documents, which may be empty.
        conditions: By label, an intervention, a `kit.hooks.Edit`, a string to put directly before each prompt, a list
            of those to combine, or None for the unsteered baseline. An edit's entries for each row refer to `prompts`,
            and its positions count the start token and any prefix.
        until: By label, a regular expression. A row's interventions and edits end once its completion matches, which
            changes only what follows the first match.
        afterwards: By label, the interventions and edits that take over once `until` has matched.
        paired: Whether all conditions use the same random draws, so that they differ only by their steering. By
            default they do, except where `model` has codebooks and no condition has an edit or a prefix.
        n_samples: The number of completions for each condition and prompt.
        max_new_tokens: The maximum length of a completion.
        temperature: The sampling temperature. 0 is greedy.
        seed: Seeds the sampling. With a seed for each label, only conditions with equal seeds are paired.

    Returns:
        One row per completion: its `condition` label, `prompt`, number of `new_tokens`, `completion` text, and the
        `ids` of the prompt and completion together. No column includes a prefix.

    Example:
        >>> cb = kit.studies.codebook
        >>> model = cb.attach(lm, ["blocks.29.hook_mlp_out"], n_codes=16)
        >>> conditions = {"baseline": None, "codes": cb.replace("Code: 7, Layer: 29"), "prompt": "At sea. "}
        >>> cb.sample(model, ["Once upon a"], conditions, n_samples=1, max_new_tokens=1).condition.tolist()
        ['baseline', 'codes', 'prompt']
    """
    texts, until = [prompts] if isinstance(prompts, str) else convert_to_list(prompts, "prompts"), until or {}
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("prompts must be strings; render a chat with tokenizer.apply_chat_template first.")
    if unknown_labels := [label for label in until if label not in conditions]:
        raise ValueError(f"until has the labels {unknown_labels}, which are not among the conditions.")
    afterwards = afterwards or {}
    if unknown_labels := [label for label in afterwards if label not in until]:
        raise ValueError(f"afterwards has the labels {unknown_labels}, which are not in until.")
    condition_seeds = seed if isinstance(seed, Mapping) else dict.fromkeys(conditions, seed)
    if missing_labels := [label for label in conditions if label not in condition_seeds]:
        raise ValueError(f"seed lacks the labels {missing_labels}; give one seed, or one for each condition.")
    rows: list[_Row[Label]] = []
    later_rows: list[_Row[Label]] = []  # the same sequences, with their steering after the match
    uses_only_codes = isinstance(model, CodebookModel)
    for label, condition in conditions.items():
        interventions, edits, prefix = _split_condition(model, label, condition)
        later_interventions, later_edits, later_prefix = _split_condition(model, label, afterwards.get(label))
        if later_prefix:
            raise ValueError(f"afterwards[{label!r}] has the prefix {later_prefix!r}; put it in conditions.")
        if label in until and any(item.at is not None for item in interventions + later_interventions):
            raise ValueError(f"Condition {label!r} may have either until= or an intervention with at=, not both.")
        create_rows = partial(_create_rows, model, label, [prefix + text for text in texts], n_samples, max_new_tokens)
        rows += create_rows(interventions, edits)
        later_rows += create_rows(later_interventions, later_edits)
        uses_only_codes &= not (edits or later_edits or prefix)
    is_paired = not uses_only_codes if paired is None else paired
    draws = [row.draw_index if is_paired else index for index, row in enumerate(rows)]
    contexts = [row.plan.sequences[row.prompt_index] for row in rows]

    stops = [partial(_has_complete_match, until[row.label]) if row.label in until else None for row in rows]
    row_seeds = [condition_seeds[row.label] for row in rows]
    seeds: list[Any] = list(map(list, zip(row_seeds, draws, strict=True)))  # the pairs that `generate` forms
    results = _steer_rows(model, rows).generate(
        contexts, max_new_tokens, temperature=temperature, seed=seeds, stop=stops if until else None, details=True
    )
    new_ids = [result.token_ids for result in results]

    stopped = [
        index
        for index, result in enumerate(results)
        if result.finish_reason == "stop" and len(new_ids[index]) < max_new_tokens
    ]
    if stopped:
        sequences = [contexts[index] + new_ids[index] for index in stopped]
        # The tokens that were already processed keep their steering, so generation resumes from the same states.
        ends = [len(ids) - 1 for ids in sequences]
        released = _steer_rows(model, [rows[index] for index in stopped], [slice(end) for end in ends])
        released = _steer_rows(released, [later_rows[index] for index in stopped], [slice(end, None) for end in ends])
        remaining_count = max_new_tokens - min(len(new_ids[index]) for index in stopped)
        seeds = [[row_seeds[index] + 2**32, draws[index] if is_paired else rank] for rank, index in enumerate(stopped)]
        continuations = released.generate(sequences, remaining_count, temperature=temperature, seed=seeds, details=True)
        for index, continuation in zip(stopped, continuations, strict=True):
            new_ids[index] = (new_ids[index] + continuation.token_ids)[:max_new_tokens]

    prompt_ids = with_start(model, texts)
    records = [
        {
            "condition": row.label,
            "prompt": texts[row.prompt_index],
            "new_tokens": len(ids),
            "completion": decode_continuation(model.tokenizer, context, ids),
            "ids": prompt_ids[row.prompt_index] + ids,
        }
        for row, context, ids in zip(rows, contexts, new_ids, strict=True)
    ]
    return pd.DataFrame(records)


def _split_condition(
    model: hooks.LanguageModel, label: Hashable, condition: Condition
) -> tuple[list[Intervention], list[hooks.Edit], str]:
    """Validate a condition, and return its interventions, its edits and its prefix."""
    methods = condition if isinstance(condition, list | tuple) else [condition]
    for method in methods:
        is_code_line = isinstance(method, str) and re.search(r"(?is)(?=.*\bcode: *\d).*\blayer: *\d", method)
        if is_code_line or not isinstance(method, Intervention | hooks.Edit | str | None):
            raise TypeError(f"Condition {label!r} has {method!r}; use replace(codes), an edit, a prefix or None.")
        if isinstance(method, Intervention) and not isinstance(model, CodebookModel):
            raise ValueError(f"Condition {label!r} changes codes, so model needs codebooks, from `fit` or `load`.")
    return (
        [method for method in methods if isinstance(method, Intervention)],
        [method for method in methods if isinstance(method, hooks.Edit)],
        "".join(method for method in methods if isinstance(method, str)),
    )


def _create_rows[Label](
    model: hooks.LanguageModel,
    label: Label,
    texts: list[str],
    n_samples: int,
    max_new_tokens: int,
    interventions: list[Intervention],
    edits: list[hooks.Edit],
) -> list[_Row[Label]]:
    """Return one condition's rows. Its edits are resolved against `texts`, with character offsets for spans."""
    prompts = [
        EncodedPrompt(encoded.text, ids, [(0, 0), *(offsets for offsets in encoded.offsets if offsets[1])])
        for encoded, ids in zip(encode_prompts(model.tokenizer, texts), with_start(model, texts), strict=True)
    ]
    sites, capabilities = model.backend.sites, ModelCapabilities()
    plan = Plan(
        prompts, edits, sites, model.tokenizer, max_continuation_length=max_new_tokens, capabilities=capabilities
    )
    return [_Row(label, interventions, plan, draw // n_samples, draw) for draw in range(len(texts) * n_samples)]


def _steer_rows[Label](
    model: hooks.LanguageModel, rows: Sequence[_Row[Label]], windows: Sequence[slice] = ()
) -> hooks.LanguageModel:
    """Return a model that steers each row by its condition. With `windows`, row i is steered only in windows[i]."""
    if isinstance(model, CodebookModel):
        windowed = [
            [dataclasses.replace(item, at=window) for item in row.interventions]
            for row, window in zip(rows, windows, strict=False)
        ]
        model = model.intervene(windowed or [row.interventions for row in rows])
    windows = windows or [slice(None)] * len(rows)
    plans = dict.fromkeys(row.plan for row in rows)
    return model.with_edits(edit for plan in plans for edit in _expand_edits(plan, rows, windows))


def _expand_edits[Label](plan: Plan, rows: Sequence[_Row[Label]], windows: Sequence[slice]) -> Iterator[hooks.Edit]:
    """Yield one condition's edits with an entry for each row of the batch. Other conditions' rows stay unedited."""
    for resolved in plan.edits:
        by_prompt = np.split(resolved.operand_indices[:-1], plan.starts[1:])  # each is indexed by position
        by_row = [
            by_prompt[row.prompt_index][window if row.plan is plan else slice(0)]
            for row, window in zip(rows, windows, strict=True)
        ]
        edit = copy.copy(resolved.edit)
        edit.sites, edit.heads = [site.name for site in resolved.sites], resolved.heads
        edit.at = [
            (window.start or 0) + np.flatnonzero(indices != UNEDITED)
            for indices, window in zip(by_row, windows, strict=True)
        ]
        if isinstance(operands := resolved.operands, Tensor):
            if isinstance(resolved.heads, int) and operands.ndim == 3:  # the value covers every head
                operands = operands[:, resolved.heads]
            is_shared = len(operands) == 1
            edit.value = operands[0] if is_shared else [operands[indices[indices != UNEDITED]] for indices in by_row]
        yield edit


def _has_complete_match(pattern: str, text: str) -> bool:
    """Return whether a match ends before `text` does. At the very end, "fire" could still become "firefly"."""
    [matches] = find_matches(pattern, [text])
    return any(match.end() < len(text) for match in matches)
