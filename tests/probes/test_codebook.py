import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from kit.probes import Codebook
from kit.probes.codebook import find_top_k


def build_codebook(seed=0, **options):
    torch.manual_seed(seed)
    codebook = Codebook(**{"width": 12, "n_codes": 200, "k": 3, "groups": 2} | options)
    with torch.no_grad():
        codebook.gain.uniform_(0.5, 2)
        codebook.bias.normal_(std=0.3)
    return codebook, torch.randn(9, 12)


@given(st.integers(0, 99), st.integers(8, 3000), st.integers(1, 8))
def test_find_top_k_matches_topk(seed, width, k):
    scores = torch.randn(2, width, 5, generator=torch.Generator().manual_seed(seed))
    assert torch.equal(scores.mT.gather(2, find_top_k(scores, k)), scores.mT.topk(k).values)


@given(st.integers(0, 99), st.sampled_from(["cosine", "euclidean", "dot"]), st.sampled_from([1, 2, 3]))
def test_codebook_matches_the_formula_for_every_token_and_group(seed, similarity, groups):
    codebook, x = build_codebook(seed, similarity=similarity, groups=groups)
    ids, y = codebook.encode(x), codebook(x).view(9, groups, -1)
    for token in range(9):
        for group, vector in enumerate(x[token].chunk(groups)):
            u = F.layer_norm(vector, vector.shape, codebook.gain[group], codebook.bias[group], 1e-5)
            codes = codebook.codes[group]
            scores = {"cosine": codes @ u / codes.norm(dim=1), "euclidean": -(codes - u).norm(dim=1), "dot": codes @ u}
            assert ids[token, group].tolist() == scores[similarity].topk(3).indices.tolist()
            torch.testing.assert_close(y[token, group], codes[ids[token, group]].mean(0))


@pytest.mark.parametrize(
    ("loss", "model_weight", "auxiliary_weight", "beta"),
    [
        ("base", 1, 0, 0),
        ("aeloss", 1, 1, 0),
        ("fullaeloss", 1, 1, 0.25),
        ("fullaeloss-2", 1, 1, 2),
        ("vqvae-0.5", 0, 1, 0.5),
    ],
)
def test_codebook_gradients_match_the_paper(loss, model_weight, auxiliary_weight, beta):
    codebook, x = build_codebook(loss=loss)
    u, ids = codebook.normalize(x).detach(), codebook.encode(x)
    output_gradient = torch.randn(9, 2, 6)
    error = codebook.decode(ids).detach() - u
    ((codebook.train()(x).view_as(output_gradient) * output_gradient).sum() + codebook.auxiliary_loss).backward()
    expected = torch.zeros_like(codebook.codes)
    for token in range(9):
        for group in range(2):
            expected[group, ids[token, group]] += (
                model_weight * output_gradient[token, group] + auxiliary_weight * 2 * error[token, group] / 9
            ) / 3
    torch.testing.assert_close(codebook.codes.grad, expected)
    torch.testing.assert_close(
        codebook.bias.grad, (output_gradient - 2 * beta * error / 9).sum(0)
    )  # the bias sums u's gradient


@pytest.mark.parametrize("similarity", ["cosine", "euclidean"])
def test_fit_initializes_from_data_and_reconstructs_held_out_rows(similarity):
    torch.manual_seed(0)
    x = 0.1 * (torch.randn(9000, 3) @ torch.randn(3, 16) + 4 * torch.randn(16))
    errors, used_fractions = [], []
    for epochs in (None, 0, 2):
        codebook = Codebook(16, 64, 4, similarity=similarity)
        codebook = codebook if epochs is None else codebook.fit(x[:8000], epochs=epochs)
        errors.append((codebook(x[8000:]) - x[8000:]).square().mean() / x.var(0).mean())
        used_fractions.append((codebook.count_codes(codebook.encode(x)) > 0).float().mean())
    assert errors[2] < 0.9 * errors[1] < 0.5 < errors[0]
    assert used_fractions[0] < 0.5 < used_fractions[2]


def test_reinitialize_dead_codes_moves_only_codes_unused_in_training():
    codebook, x = build_codebook()
    codebook(x)
    assert codebook.usage.sum() == 0
    codebook.train()(x)
    is_used, initial_codes = codebook.usage > 0, codebook.codes.detach().clone()
    assert codebook.usage.sum() == 9 * 2 * 3
    assert codebook.reinitialize_dead_codes(codebook.last_inputs) == (~is_used).sum()
    assert torch.equal(codebook.codes[is_used], initial_codes[is_used])
    assert torch.cdist(codebook.codes[0][~is_used[0]], codebook.normalize(x)[:, 0]).min(1).values.max() < 0.01


def test_encode_follows_in_place_changes_to_the_codes():
    codebook, x = build_codebook()
    codebook.encode(x)
    with torch.no_grad():
        codebook.codes[:, 7] = codebook.normalize(x)[0]
    assert codebook.encode(x)[0, :, 0].tolist() == [7, 7]
