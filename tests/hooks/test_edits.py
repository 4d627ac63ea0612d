"""Edits, positions, pooling and input validation."""

import numpy as np
import pytest
import torch

from kit.hooks import Add, Apply, ProjectOut, Replace, Span
from tests import tiny
from tests.tiny import NAMES, PROMPTS, assert_close

SITE, HEAD_SITE = "blocks.1.hook_resid_post", "blocks.1.attn.hook_z"


def create_noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


def test_replace_at_all_positions_reproduces_source_prompt(lm):
    source, target = [[5, 6, 7], [8, 9]], [[20, 21, 22], [20, 21]]
    states = lm.read(source, SITE, at=slice(None), pool="none")
    assert_close(
        lm.score(target, ["!"], edits=[Replace(SITE, states, at=[range(3), range(2)])]), lm.score(source, ["!"])
    )


@pytest.mark.parametrize("shape", [(32,), (6, 32)])
def test_project_out_removes_only_its_direction(lm, shape):
    x, unit = lm.read(PROMPTS, SITE), torch.nn.functional.normalize(create_noise(*shape), dim=-1)
    expected = x - (x * unit).sum(-1, keepdim=True) * unit
    assert_close(lm.read(PROMPTS, SITE, edits=[ProjectOut(SITE, 7 * unit.numpy())]), expected)


def test_project_out_accepts_non_orthogonal_redundant_basis(lm):
    basis = torch.eye(32)[[0, 0, 1]] + torch.eye(32)[1]
    expected = lm.read(PROMPTS, SITE)
    expected[:, :2] = 0
    assert_close(lm.read(PROMPTS, SITE, edits=[ProjectOut(SITE, basis=basis)]), expected)


@pytest.mark.parametrize(
    ("heads", "value"),
    [(2, 0), ([0, 2], 0), (2, create_noise(8)), (2, create_noise(6, 8)), ([0, 2], create_noise(2, 8))],
)
def test_edit_changes_only_selected_heads(lm, heads, value):
    expected = lm.read(PROMPTS, HEAD_SITE)
    expected[:, heads] = value
    assert_close(lm.read(PROMPTS, HEAD_SITE, edits=[Replace(HEAD_SITE, value, heads=heads)]), expected)


def test_edit_skips_row_with_none_position(lm):
    change = lm.read(PROMPTS[:2], SITE, edits=[Add(SITE, 1, at=[None, -1])]) - lm.read(PROMPTS[:2], SITE)
    assert_close(change, torch.tensor([[0.0], [1.0]]).expand(2, 32))


def test_edits_apply_in_order_after_standing_edits(lm):
    standing = lm.with_edits([Replace(SITE, 2)])
    assert standing.read(PROMPTS, SITE, edits=Apply(SITE, lambda x: x.mul_(3))).unique().tolist() == [6]
    assert standing.model is lm.model
    assert lm.edits == ()


def test_apply_runs_random_function_per_duplicate_prompt(lm):
    x = lm.read(["Hi"] * 3, SITE, edits=[Apply(SITE, torch.randn_like)])
    assert len(x.unique(dim=0)) == 3


def test_edit_subclass_receives_positions_and_may_modify_arguments(lm):
    positions = []

    class RecordingAdd(Add):
        def apply(self, x, value, tokens):
            positions.append(tokens.positions.tolist())
            return value.add_(x)

    expected = lm.generate([[5, 6]], 4, edits=[Add(SITE, create_noise(32))])
    assert lm.generate([[5, 6]], 4, edits=[RecordingAdd(SITE, create_noise(32))]) == expected
    assert positions == [[0, 1], [2], [3], [4]]


def test_forward_propagates_gradients_to_edits(lm):
    layer, vectors = torch.nn.Linear(32, 32), torch.zeros(6, 32, requires_grad=True)
    lm.forward(PROMPTS, edits=[Apply(SITE, layer), Add(SITE, vectors, at=NAMES)]).square().mean().backward()
    assert layer.weight.grad.abs().sum() > 0
    assert (vectors.grad.abs().sum(1) > 0).all()


def test_read_and_edits_accept_module_path(lm):
    path = next(name for name, _ in lm.model.named_modules() if name.endswith(".1.mlp"))
    assert_close(lm.read(PROMPTS, path), lm.read(PROMPTS, "blocks.1.hook_mlp_out"))
    banned = Add("lm_head", -100 * torch.eye(len(lm.tokenizer))[lm.encode(["!"])[0][-1]])
    assert (lm.score(PROMPTS, ["!"], edits=[banned]) < -90).all()


def test_score_pads_per_row_options_with_minus_infinity(lm):
    scores = lm.score(PROMPTS[:2], [[" Paris"], [" Rome", " Paris"]])
    assert scores[0, 1] == -torch.inf
    assert_close(scores[[0, 1], [0, 1]], lm.score(PROMPTS[:2], [" Paris"])[:, 0])


def test_read_pools_by_mean_and_concat(lm):
    rows = lm.read(PROMPTS, SITE, at=[Span(name, tokens="all") for name in NAMES], pool="none")
    mean = lm.read(PROMPTS, SITE, at=[Span(name, tokens="all") for name in NAMES], pool="mean")
    ends = lm.read(PROMPTS, SITE, at=[Span(name, tokens="ends") for name in NAMES], pool="concat")
    assert_close(mean, torch.stack([row.mean(0) for row in rows]))
    assert_close(ends, torch.stack([torch.cat([row[0], row[-1]]) for row in rows]))


def test_generate_applies_sampling_options_and_reports_finish_reason(lm):
    greedy = lm.generate(PROMPTS, 8)
    assert (
        lm.generate(PROMPTS, 8, temperature=1, top_k=1) == lm.generate(PROMPTS, 8, temperature=1, top_p=1e-6) == greedy
    )
    samples = lm.generate(["Hi"] * 4, 8, temperature=1, seed=3)
    assert len(set(samples)) == 4
    assert lm.generate(["Hi"] * 2, 8, temperature=1, seed=3) == samples[:2] != lm.generate(["Hi"] * 2, 8, temperature=1)

    def generate_forced(token, **options):
        [result] = lm.generate(
            "Hi", 3, edits=[Replace("lm_head", torch.eye(len(lm.tokenizer))[token])], details=True, **options
        )
        return result.text, result.finish_reason

    token_id = lm.encode(["!"])[0][-1]
    assert [generate_forced(1), generate_forced(token_id), generate_forced(token_id, stop="!!")] == [
        ("", "eos"),
        ("!!!", "length"),
        ("", "stop"),
    ]


def test_read_disables_dropout_and_restores_training_mode(lm):
    clean = lm.read(PROMPTS, SITE)
    lm.model.train()
    assert_close(lm.read(PROMPTS, SITE), clean)
    assert all(module.training for module in lm.model.modules())


@pytest.mark.parametrize(
    ("at", "positions"),
    [
        (0, [0]), (-2, [7]), (slice(-2, None), [7, 8]), (range(2), [0, 1]), ([[1, "Bach"]], [1, 5]), ("Bach", [5]),
        (Span("was", occurrence=1), [7]), (Span(chars=(3, 12), tokens="all"), [2, 3]), (Span("Bach", shift=1), [6]),
        (Span("Bach", window=(9, 1)), [0, 1, 2, 3, 4, 5, 6]), (Span(tokens="ends"), [1, 8]), (np.array([3]), [3]),
    ],
)  # fmt: skip
def test_positions_resolves_selector(lm, at, positions):
    assert lm.positions(["In what year was Bach born was?"], at) == [positions]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.read(PROMPTS, "blocks.7.hook_resid_post"), r"Unknown site .* blocks.<0-2>.hook_resid_post"),
        (lambda lm: lm.read(PROMPTS, SITE, at="Ada"), "Row 1: 'Ada' does not occur"),
        (lambda lm: lm.read(["Hi Hi"], SITE, at="Hi"), "occurs 2 times"),
        (lambda lm: lm.read(["Hi Anna"], SITE, at="Ann"), "only a part of ' Anna'"),
        (lambda lm: lm.read(PROMPTS, SITE, at=[0, 1]), "2 entries for 6 prompts"),
        (lambda lm: lm.read(PROMPTS, SITE, at=4), "Row 2: position 4 is outside"),
        (lambda lm: lm.read(PROMPTS, SITE, at=slice(None)), "say how to pool"),
        (lambda lm: lm.read(["Hi", "x " * 200], SITE), "Row 1: the prompt has .* context length of 128"),
        (lambda lm: lm.generate(["Hi"], 200), "with 200 new ones, past the model's context"),
        (lambda lm: lm.read([], SITE), "no prompts"),
        (lambda lm: lm.read([[9999]], SITE), "token id outside"),
        (lambda lm: lm.read(PROMPTS, SITE, edits=[Add(SITE, create_noise(31))]), r"shape \[31\], and .* has \[32\]"),
        (lambda lm: lm.read(PROMPTS, SITE, edits=[Add(SITE, create_noise(4, 32))]), "4 rows for 6 prompts"),
        (lambda lm: lm.read(PROMPTS, SITE, edits=[Add(SITE, create_noise(32) * torch.nan)]), "NaN"),
        (lambda lm: lm.read(PROMPTS, SITE, edits=[Add(HEAD_SITE, 1, heads=4)]), "heads 0 to 3"),
        (lambda lm: lm.read(PROMPTS, SITE, edits=[Apply(SITE, torch.sum)]), "must return a tensor of the shape"),
        (lambda lm: lm.generate(PROMPTS, top_k=5), "need a temperature"),
    ],
)
def test_invalid_input_raises_one_line_error(lm, call, message):
    with pytest.raises(ValueError, match=message) as error:
        call(lm)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("heads", [[[3], [1], [3]], [[0, 2], None, [1]], torch.tensor([[0, 1], [2, 3], [1, 0]])])
def test_nested_heads_have_one_entry_per_row(heads):
    lm, site, prompts = tiny.load("llama"), "blocks.0.attn.hook_z", [PROMPTS[0]] * 3
    expected = [
        lm.score(prompt, [" Rome"], edits=[] if row_heads is None else Replace(site, 0, heads=row_heads))
        for prompt, row_heads in zip(prompts, heads, strict=True)
    ]
    assert_close(lm.score(prompts, [" Rome"], edits=Replace(site, 0, heads=heads)), torch.cat(expected))
    with pytest.raises(ValueError, match="one entry for each of the 2 prompts"):
        lm.score(prompts[:2], [" Rome"], edits=Replace(site, 0, heads=heads))


def test_nested_heads_take_values_per_row():
    lm, site, values = tiny.load("llama"), "blocks.0.attn.hook_z", torch.arange(16.0).view(2, 1, 8)
    z = lm.read(["Hi", "Hi"], site, edits=Replace(site, values, heads=[[3], [1]]))
    assert torch.equal(z[[0, 1], [3, 1]], values[:, 0])
    assert_close(z[[0, 1], [1, 3]], lm.read("Hi", site)[0, [1, 3]])


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")  # torch calls it for forward mode
@pytest.mark.parametrize("method", ["score", "read", "forward"])
def test_forward_mode_derivative_of_edit_equals_finite_difference(method):
    lm, prompts = tiny.load("llama"), [PROMPTS[0]] * 3
    zeros, tangents = torch.zeros(3, 32), torch.linspace(-1, 1, 96).view(3, 32)
    calls = {
        "score": lambda edited: edited.score(prompts, [" Rome"]),
        "read": lambda edited: edited.read(prompts, "blocks.2.hook_resid_post"),
        "forward": lambda edited: edited.forward(prompts),
    }

    def compute_output(vectors):
        return calls[method](lm.with_edits([Add(SITE, vectors, at=-2), Add(SITE, 0.5)]))

    expected = (compute_output(0.01 * tangents) - compute_output(-0.01 * tangents)).detach() / 0.02
    assert_close(torch.func.jvp(compute_output, (zeros,), (tangents,))[1], expected, 0.01)
    with torch.autograd.forward_ad.dual_level():
        output = compute_output(torch.autograd.forward_ad.make_dual(zeros, tangents))
        assert_close(torch.autograd.forward_ad.unpack_dual(output).tangent, expected, 0.01)
