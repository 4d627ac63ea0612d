"""Read entities' representations at chosen layers and tokens."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from kit.hooks import LanguageModel, Span
from kit.hooks.tokens import RowError
from kit.studies.numeric.properties import Property

_SHIFTED_POOLINGS = ("after", "prefix", "suffix")  # these count on into `Property.suffix` if the question is short


def layer_at(lm: LanguageModel, depth: float) -> int:
    """Convert a relative depth to a layer, rounding half up.

    Args:
        lm: The model.
        depth: A fraction of the model's blocks, from 0 to 1.

    Returns:
        The layer. Layer ℓ is the residual stream after ℓ blocks, so layer 0 is the embedding.
    """
    return lm.get_layer_at_depth(depth)


def site(layer: int) -> str:
    """Name the residual stream at a layer.

    Args:
        layer: The number of blocks that precede the site.

    Returns:
        The site's name, such as "blocks.9.hook_resid_post" for layer 10.
    """
    return f"blocks.{layer - 1}.hook_resid_post" if layer else "blocks.0.hook_resid_pre"


def pooled_span(pooling: str, chars: tuple[int, int], token_index: int = 0) -> Span:
    """Select the tokens that a pooling reads.

    Args:
        pooling: One of the poolings that `represent` lists.
        chars: The name's character range in the prompt, from `Property.fill`.
        token_index: The token that "prefix" and "suffix" select, counted from 0.

    Returns:
        The span, which can be passed as `at`.
    """
    spans = {
        "last": Span(chars=chars),
        "first": Span(chars=chars, tokens="first"),
        "first_last": Span(chars=chars, tokens="ends"),
        "mean": Span(chars=chars, tokens="all"),
        "after": Span(chars=chars, shift=1),
        "prefix": Span(tokens="first", shift=token_index),
        "suffix": Span(chars=chars, shift=1 + token_index),
        "prompt_mean": Span(tokens="all"),
    }
    if pooling not in spans:
        raise ValueError(f"Unknown pooling {pooling!r}; choose from {', '.join(spans)}.")
    return spans[pooling]


def represent(
    lm: LanguageModel,
    prop: Property,
    names: Iterable[str],
    layers: int | Sequence[int],
    poolings: str | Sequence[str] = "last",
    *,
    token_index: int = 0,
) -> dict[tuple[int, str], torch.Tensor]:
    """Read the entities' representations for every layer and pooling, in one pass over the prompts.

    Args:
        lm: The model.
        prop: The property whose prompt the names are inserted into.
        names: The entities' names.
        layers: One layer or several.
        poolings: One pooling or several. "last", "first" and "mean" read the name's tokens, and "first_last"
            concatenates its first and last. "after" is the token after the name. "prefix" is a token of the prompt,
            and "suffix" is one of those after the name. These three count on into the property's `suffix` if the
            question ends too soon. "prompt_mean" averages all of the question's tokens but the special ones.
        token_index: The token that "prefix" and "suffix" select, counted from 0.

    Returns:
        A tensor [n, d] for each (layer, pooling), or [n, 2d] with "first_last".

    Example:
        >>> prop = kit.studies.numeric.load_property("people")
        >>> x = kit.studies.numeric.represent(lm, prop, ["Ada Lovelace", "Bach"], 9, ["last", "first_last"])
        >>> x[9, "last"].shape, x[9, "first_last"].shape
        (torch.Size([2, 576]), torch.Size([2, 1152]))
    """
    layers = list(layers) if isinstance(layers, Iterable) else [layers]
    names = list(names)
    locations = {
        pooling: locate_pooling(lm, prop, names, pooling, token_index)
        for pooling in ([poolings] if isinstance(poolings, str) else poolings)
    }
    # Each distinct prompt is read once, at the union of the poolings' positions.
    position_sets: dict[str, set[int]] = defaultdict(set)
    for prompt, positions in itertools.chain(*locations.values()):
        position_sets[prompt].update(positions)
    unions = {prompt: sorted(positions) for prompt, positions in position_sets.items()}
    activations = lm.read(list(unions), [site(layer) for layer in layers], at=list(unions.values()), pool="none")
    by_prompt = {  # [layers, tokens, d] each
        prompt: torch.stack([activations[site(layer)][index] for layer in layers])
        for index, prompt in enumerate(unions)
    }
    activations.clear()  # to bound peak memory

    representations: dict[tuple[int, str], torch.Tensor] = {}
    for pooling, pairs in locations.items():
        rows = (by_prompt[prompt][:, list(map(unions[prompt].index, positions))] for prompt, positions in pairs)
        pooled = torch.stack([x.flatten(1) if pooling == "first_last" else x.mean(1) for x in rows], dim=1)
        representations |= {(layer, pooling): x for layer, x in zip(layers, pooled, strict=True)}
    return representations


def locate_pooling(
    lm: LanguageModel, prop: Property, names: Sequence[str], pooling: str, token_index: int
) -> list[tuple[str, list[int]]]:
    """Return each entity's prompt and the positions that `pooling` reads in it, without running the model."""
    prompts, name_ranges = prop.fill(names, suffix=pooling in _SHIFTED_POOLINGS)
    spans = [pooled_span(pooling, name_range, token_index) for name_range in name_ranges]
    try:
        return list(zip(prompts, lm.positions(prompts, spans), strict=True))
    except RowError as error:
        advice = " Lower token_index, or set a prompt with more words after {}." if spans[error.row].shift else ""
        raise ValueError(
            f"pooling={pooling!r} with token_index={token_index} fails for {names[error.row]!r}: {error.reason}{advice}"
        ) from None
