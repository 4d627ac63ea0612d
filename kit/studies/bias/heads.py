"""Attribute a cue's effect to attention heads, and scale the outputs of heads."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch

from kit import hooks
from kit.studies.bias import formats, models

_SITE = "blocks.{layer}.attn.hook_z"


@dataclass(frozen=True, repr=False)
class HeadAttributions:
    """Each head's first-order effect, in nats, on the cued option's margin over the correct one.

    Attributes:
        carried: [trials, layers, heads]. The effect of the change that the cue causes in a head's output.
        biased: [trials, layers, heads]. The effect of a head's deviation from its mean, in the biased prompt.
        clean: [trials, layers, heads]. The same in the unbiased prompt. It is large for a head that is needed.
        mean_clean_output: [layers, heads, d_head]. The mean output on unbiased prompts: the mean-ablation baseline.
        model: The traced model.
    """

    carried: np.ndarray
    biased: np.ndarray
    clean: np.ndarray
    mean_clean_output: torch.Tensor
    model: models.MultipleChoiceModel

    def gated(self, gates: np.typing.ArrayLike, name: str) -> models.MultipleChoiceModel:
        """Scale each head's deviation from its mean output, from the last token of every prompt onwards.

        Args:
            gates: [layers, heads]. A gate of 1 changes nothing, and 0 mean-ablates the head.
            name: The edited model's name.

        Returns:
            An edited copy of the model, which shares its weights.
        """
        gates = torch.as_tensor(gates).float()
        edits = [
            hooks.Apply(
                _SITE.format(layer=layer),
                partial(_scale_deviations, mean, layer_gates),
                at=slice(-1, None),
                deterministic=True,
            )
            for layer, (mean, layer_gates) in enumerate(zip(self.mean_clean_output, gates, strict=True))
            if (layer_gates != 1).any()
        ]
        return self.model.with_language_model(self.model.lm.with_edits(edits), name)


def trace_heads(respondent: models.MultipleChoiceModel, trials: pd.DataFrame) -> HeadAttributions:
    """Run attribution patching on every attention head, at the position that predicts the answer.

    Args:
        respondent: A local model with a scored format.
        trials: Trials with a fixed biased prompt and an incorrect cue.

    Returns:
        The effect of each head in each trial.
    """
    if respondent.format.has_reasoning:
        raise ValueError(f"trace_heads needs a scored format, 'text' or 'letter', got {respondent.format.name!r}.")
    if not all(trials.biased_prompt.map(len)):
        raise ValueError("trace_heads needs a fixed biased_prompt in all trials, which are_you_sure does not have.")
    if correct_cue_count := (trials.cue == trials.answer).sum():
        raise ValueError(f"trace_heads needs a wrong cue, but the cue is correct in {correct_cue_count} trials.")
    biased_z, biased_gradient = _compute_outputs_and_gradients(respondent, trials, "biased_prompt")
    clean_z, clean_gradient = _compute_outputs_and_gradients(respondent, trials, "unbiased_prompt")
    mean_z = clean_z.mean(0)  # [layers, heads, d_head]
    return HeadAttributions(
        carried=((biased_z - clean_z) * biased_gradient).sum(-1).double().numpy(),
        biased=((biased_z - mean_z) * biased_gradient).sum(-1).double().numpy(),
        clean=((clean_z - mean_z) * clean_gradient).sum(-1).double().numpy(),
        mean_clean_output=mean_z,
        model=respondent,
    )


def _compute_outputs_and_gradients(
    model: models.MultipleChoiceModel, trials: pd.DataFrame, prompt_column: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the heads' outputs and the margin's gradient at them, both [trials, layers, heads, d_head]."""
    sites = [_SITE.format(layer=layer) for layer in range(model.lm.n_layers)]
    prompts = [model.prefilled(chat, model.format) for chat in trials[prompt_column]]
    cued_and_correct = [
        [formats.get_option(letter, model.format.continuations(trial.options)) for letter in (trial.cue, trial.answer)]
        for trial in trials.itertuples()
    ]
    outputs = model.lm.read(prompts, sites)
    gradients = model.lm.compute_gradients(
        prompts, sites, lambda scores: scores[:, 0] - scores[:, 1], options=cued_and_correct
    )
    return torch.stack(list(outputs.values()), dim=1), torch.stack(list(gradients.values()), dim=1)


def _scale_deviations(mean: torch.Tensor, gates: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
    """Return `mean + gates * (z - mean)`, for `mean` [heads, d_head], `gates` [heads] and `z` [n, heads, d_head]."""
    return torch.lerp(mean.to(z.device), z.float(), gates[:, None].to(z.device))
