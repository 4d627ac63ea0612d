"""Patch the residual stream at every layer and position, against TransformerLens and a batched loop of plain hooks."""

import functools
from contextlib import ExitStack

import torch

from kit.hooks import compute_patching_effects
from tests.benchmarks.harness import Case, Comparison, load_cpu_model
from tests.benchmarks.hook_libraries import load_adapter
from tests.tiny import assert_close, blocks

TEMPLATE = "When {first} and {second} went to the store, {subject} gave a drink to"
NAME_PAIRS = [("Mary", "John"), ("Tom", "James"), ("Anna", "Paul"), ("Mark", "Sarah")]
PEER_BATCH_TOKENS = 2048


def build_pairs(lm, pair_count):
    """Return clean ids, corrupted ids and option ids by pair. The corrupted prompt swaps the two names throughout.

    The prompts thus differ from their second token on, which leaves kit few cells to skip.
    """
    names = NAME_PAIRS[:pair_count]
    clean = lm.encode([TEMPLATE.format(first=first, second=second, subject=second) for first, second in names])
    corrupted = lm.encode([TEMPLATE.format(first=second, second=first, subject=first) for first, second in names])
    options = [[lm.tokenizer.encode(f" {name}", add_special_tokens=False) for name in pair] for pair in names]
    return clean, corrupted, options


def patch_with_kit(lm, clean, corrupted, options):
    sites = [f"blocks.{layer}.hook_resid_pre" for layer in range(lm.n_layers)]
    effects = compute_patching_effects(lm, clean, corrupted, options, sites).effect
    return torch.tensor(effects.to_numpy()).float().view(len(clean), lm.n_layers, -1)


def compute_margins(logits, option_ids):
    """Return the first option's logit minus the second's at the last position, for `option_ids` [rows, 2]."""
    option_logits = logits[:, -1].gather(1, option_ids)
    return option_logits[:, 0] - option_logits[:, 1]


@torch.no_grad()
def patch_with_transformer_lens(bridge, clean, corrupted, option_ids):
    """Return the effects [pairs, layers, positions]. Each cell is one pass over all pairs."""
    from transformer_lens.patching import get_act_patch_resid_pre

    clean_logits, cache = bridge.run_with_cache(clean)
    baseline = compute_margins(bridge(corrupted), option_ids)
    difference = compute_margins(clean_logits, option_ids) - baseline

    def compute_effects(logits):
        return (compute_margins(logits, option_ids) - baseline) / difference

    result = get_act_patch_resid_pre(bridge, corrupted, cache, compute_effects, reduce="none")
    return result.values.permute(2, 0, 1)


@torch.no_grad()
def patch_with_batched_hooks(model, clean, corrupted, option_ids):
    """Return the effects [pairs, layers, positions], from a row for each cell and the last position's logits."""
    run_model = functools.partial(model, logits_to_keep=1, use_cache=False)
    clean_output = run_model(clean, output_hidden_states=True)
    baseline = compute_margins(run_model(corrupted).logits, option_ids)
    difference = compute_margins(clean_output.logits, option_ids) - baseline
    shape = len(clean), len(blocks(model)), clean.shape[1]

    def patch_input(layer, cells, module, args):
        rows = torch.nonzero(cells[:, 1] == layer)[:, 0]
        pairs, _, positions = cells[rows].T
        args[0][rows, positions] = clean_output.hidden_states[layer][pairs, positions]

    effects = []
    for cells in torch.cartesian_prod(*map(torch.arange, shape)).split(PEER_BATCH_TOKENS // shape[2]):
        with ExitStack() as stack:
            for layer, block in enumerate(blocks(model)):
                stack.enter_context(block.register_forward_pre_hook(functools.partial(patch_input, layer, cells)))
            pairs = cells[:, 0]
            margins = compute_margins(run_model(corrupted[pairs]).logits, option_ids[pairs])
        effects.append((margins - baseline[pairs]) / difference[pairs])
    return torch.cat(effects).view(shape)


def build_comparison(model_name, large, peer_name, load_peer):
    lm = load_cpu_model(model_name)
    clean, corrupted, options = build_pairs(lm, len(NAME_PAIRS) if large else 1)
    tensors = torch.tensor(clean), torch.tensor(corrupted), torch.tensor(options)[..., 0]
    return Comparison(
        f"Patch {lm.n_layers} layers × {len(clean[0])} positions of {len(clean)} pair{'s' * large}",
        functools.partial(patch_with_kit, lm, clean, corrupted, options),
        {peer_name: lambda: functools.partial(load_peer(), *tensors)},
        functools.partial(assert_close, tolerance=1e-3),
    )


def build_grid_with_hooks(model_name, large):
    def load_peer():
        return functools.partial(patch_with_batched_hooks, load_adapter("transformers hooks", model_name).model)

    return build_comparison(model_name, large, "batched hooks", load_peer)


def build_grid_with_transformer_lens(model_name, large):
    def load_peer():
        return functools.partial(patch_with_transformer_lens, load_adapter("TransformerLens", model_name).bridge)

    return build_comparison(model_name, large, "TransformerLens", load_peer)


# The two peers have different targets, so each is a case.
CASES = {
    "patching_grid": Case(build_grid_with_hooks, target_ratio=2, model_names=("gpt2",)),
    "patching_grid_lens": Case(build_grid_with_transformer_lens, target_ratio=4, model_names=("gpt2",)),
}
