"""On a simulated accelerator: few transfers for each generated token, and work that stays on the model's devices."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from kit.hooks import Add, ProjectOut, Replace
from kit.studies import codebook
from tests import tiny
from tests.simulated_devices import FIRST_DEVICE, SECOND_DEVICE, SimulatedDevices
from tests.tiny import PROMPTS

LAYER_COUNT, ROW_COUNT, MAX_TRANSFERS_PER_TOKEN = 7, 28, 10
SITES = [f"blocks.{layer}.attn.hook_z" for layer in range(LAYER_COUNT)]


def add_edits(lm):
    vectors = torch.randn(ROW_COUNT, 32, generator=torch.Generator().manual_seed(0))
    additions = [Add(f"blocks.{layer}.hook_resid_post", vectors) for layer in range(LAYER_COUNT)]
    projection = ProjectOut([f"blocks.{layer}.hook_mlp_out" for layer in range(LAYER_COUNT)], basis=vectors[:2])
    return lm.with_edits([*additions, projection, Replace(SITES, 0, heads=[0, 2])])


def add_steering(lm):
    modes = [codebook.replace, codebook.fill, codebook.append, codebook.ban, codebook.block]
    interventions = [
        modes[row % len(modes)]([codebook.Code(row, layer, 0) for layer in range(LAYER_COUNT)])
        for row in range(ROW_COUNT)
    ]
    return codebook.attach(lm, SITES, n_codes=64, k=2).intervene(interventions)


def test_simulated_devices_count_transfers_and_reject_mixed_devices():
    with SimulatedDevices() as simulation:
        tensor = torch.ones(3).to(FIRST_DEVICE)
        assert ((tensor + 1).device, simulation.transfer_count) == (FIRST_DEVICE, 1)
        assert (tensor[[0, 1]].tolist(), simulation.transfer_count) == ([1, 1], 3)
        with pytest.raises(RuntimeError, match="several devices"):
            tensor + torch.ones(3)


@pytest.mark.parametrize("finish_early", [False, True])
@pytest.mark.parametrize("prepare", [lambda lm: lm, add_edits, add_steering], ids=["plain", "edited", "steered"])
def test_generate_makes_at_most_ten_transfers_per_token(prepare, finish_early):
    lm = prepare(tiny.load("llama", num_hidden_layers=LAYER_COUNT))
    stops = [lambda text, row=row: len(text) > row for row in range(ROW_COUNT)] if finish_early else None

    def generate_texts(token_count):
        return lm.generate(["Hi"] * ROW_COUNT, token_count, temperature=1.0, stop=stops)

    expected, counts = generate_texts(12), []
    with SimulatedDevices() as simulation:
        lm.model.to(FIRST_DEVICE)
        for token_count in (2, 2, 12):  # the first call also moves the codebooks
            simulation.transfer_count = 0
            texts = generate_texts(token_count)
            counts.append(simulation.transfer_count)
    assert texts == expected
    assert 1 <= (counts[2] - counts[1]) / 10 <= MAX_TRANSFERS_PER_TOKEN


def move_module(module, device, output_device):
    """Move a module, with hooks that move its inputs and outputs, as accelerate's do."""

    def move_inputs(module, args, kwargs):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))

    module.to(device)
    module.register_forward_pre_hook(move_inputs, with_kwargs=True)
    module.register_forward_hook(lambda module, args, output: output.to(output_device))


def test_generate_on_split_model_equals_single_device():
    lm = add_edits(tiny.load("llama", num_hidden_layers=LAYER_COUNT))
    options = {"temperature": 1.0, "stop": [lambda text, row=row: len(text) > row for row in range(ROW_COUNT)]}
    expected = lm.generate(["Hi"] * ROW_COUNT, 12, **options)
    with SimulatedDevices():
        lm.model.to(FIRST_DEVICE)
        move_module(tiny.blocks(lm.model)[1], SECOND_DEVICE, output_device=FIRST_DEVICE)
        move_module(lm.model.lm_head, SECOND_DEVICE, output_device=SECOND_DEVICE)
        assert lm.generate(["Hi"] * ROW_COUNT, 12, **options) == expected


def test_codebook_training_runs_on_site_devices(monkeypatch):
    lm, fitted_devices, fit = tiny.load("llama"), [], codebook.model.Codebook.fit
    corpus, block = lm.encode(PROMPTS), tiny.blocks(lm.model)[1]

    def record_device(self, *args, **kwargs):
        fitted_devices.append(self.codes.device)
        return fit(self, *args, **kwargs)

    monkeypatch.setattr(codebook.model.Codebook, "fit", record_device)
    with SimulatedDevices():
        lm.model.to(FIRST_DEVICE)
        move_module(block, SECOND_DEVICE, output_device=FIRST_DEVICE)
        fitted = codebook.fit(lm, corpus, SITES[:2], n_codes=8, k=2)
        tuned = codebook.finetune(fitted, corpus, steps=3, revive_every=1, learning_rate=1e-2)
        assert fitted_devices == [quantizer.codes.device for quantizer in tuned.codebooks.values()]
        assert fitted_devices == [FIRST_DEVICE, SECOND_DEVICE]
        assert not any(torch.equal(fitted.codebooks[site].codes, tuned.codebooks[site].codes) for site in SITES[:2])
        assert len(tuned.generate(PROMPTS, 3)) == len(PROMPTS)
