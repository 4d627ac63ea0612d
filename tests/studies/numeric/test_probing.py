import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import PowerTransformer

from kit.studies import numeric
from tests.tiny import assert_close

POOLINGS = ("last", "first", "first_last", "mean", "after", "prefix", "suffix", "prompt_mean")


@pytest.fixture(scope="module")
def prop():
    return numeric.load_property("people", sizes=(60, 30, 30))


def test_layer_at_rounds_half_up(lm):
    for layer_count, depth, expected in [(32, 0.3, 10), (40, 0.3, 12), (30, 0.35, 11), (5, 0.5, 3), (30, 0, 0)]:
        lm.n_layers = layer_count
        assert numeric.layer_at(lm, depth) == expected


def test_site_is_output_of_preceding_block():
    assert numeric.site(10) == "blocks.9.hook_resid_post"


def test_represent_accepts_numpy_integer_layer(lm, prop):
    assert list(numeric.represent(lm, prop, ["Bach"], np.int64(1))) == [(1, "last")]


def test_represent_equals_sliced_hidden_states_for_every_pooling(lm, prop):
    names = ["Ada Lovelace", "Bach"]
    representations = numeric.represent(lm, prop, names, [0, 2], POOLINGS, token_index=1)
    first = len(lm.tokenizer.encode(" In what year was"))
    for row, name in enumerate(names):
        token_ids = lm.tokenizer.encode(f" In what year was {name} born?")
        last = len(token_ids) - 3
        hidden_states = lm.model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
        for layer in (0, 2):
            h = hidden_states[layer][0].detach()  # [tokens, d]
            expected = {
                "last": h[last],
                "first": h[first],
                "first_last": h[[first, last]].flatten(),
                "mean": h[first : last + 1].mean(0),
                "after": h[last + 1],
                "prefix": h[2],
                "suffix": h[last + 2],
                "prompt_mean": h[1:].mean(0),
            }
            for pooling in POOLINGS:
                assert_close(representations[layer, pooling][row], expected[pooling])


@pytest.mark.parametrize("transform", numeric.TRANSFORMS)
def test_targets_preserve_order_and_are_fitted_on_train_only(prop, transform):
    y = numeric.targets(prop, transform)
    assert (np.diff(y["train"][np.argsort(prop.train.value)]) >= 0).all()
    truncated_prop = numeric.load_property("people", sizes=(60, 5, 5))
    np.testing.assert_allclose(numeric.targets(truncated_prop, transform)["test"], y["test"][:5])


@pytest.mark.parametrize("transform", numeric.TRANSFORMS)
@pytest.mark.parametrize(
    ("offset", "scale"), [(1990, 1), (-2020, 1), (-15, 1), (1e9, 1), (0, 1e-12), (1e-9, 1e-10), (0, 1e15)]
)
def test_transform_keeps_values_distinct_inside_and_outside_train_range(transform, offset, scale):
    steps = np.arange(-10, 41)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        train = offset + scale * np.round(30 * rng.beta(*rng.uniform(0.5, 4, size=2), size=200))
        apply_transform = numeric.fit_target_transform(train, transform)
        assert (np.diff(apply_transform(offset + scale * steps)) > 0).all()
        if transform in ("power", "standard"):
            assert apply_transform(train).std() == pytest.approx(1)


@pytest.mark.parametrize(("sign", "offset"), [(1, 0), (-1, 0), (1, -3)])
def test_power_transform_equals_scikit_learn_where_that_is_stable(sign, offset):
    values = offset + sign * np.random.default_rng(0).lognormal(1, size=200)
    expected = PowerTransformer().fit_transform(values[:, None]).ravel()
    np.testing.assert_allclose(numeric.fit_target_transform(values, "power")(values), expected, atol=1e-4)


def test_power_transform_keeps_held_out_outlier_on_the_scale_of_its_z_score():
    years = 1990 + np.round(30 * np.random.default_rng(0).beta(1, 4, size=200))
    [target] = numeric.fit_target_transform(years, "power")(np.array([1066.0]))
    assert 1 < target / ((1066 - years.mean()) / years.std()) < 10


@pytest.mark.parametrize("verbalizer", ["question", "mention"])
def test_default_prompt_supports_every_pooling_independently(lm, verbalizer):
    prop = numeric.load_property("places/latitude", verbalizer=verbalizer, sizes=(10, 3, 3))
    names = ["Rome", "Washington, D.C.", "Rome"]
    together = numeric.represent(lm, prop, names, 2, POOLINGS, token_index=1)
    for pooling in POOLINGS:
        assert_close(together[2, pooling], numeric.represent(lm, prop, names, 2, pooling, token_index=1)[2, pooling])
    position = len(lm.tokenizer.encode(prop.prompt.partition("{}")[0] + "Rome")) + 1
    assert_close(together[2, "suffix"][:1], lm.read(prop.fill(["Rome"], suffix=True)[0], numeric.site(2), at=position))


def test_sweep_recovers_linear_target_only_in_real_condition():
    rng = np.random.default_rng(0)
    x = {split: rng.normal(size=(300, 20)) for split in ("train", "dev", "test")}
    y = {split: rows[:, 3] - rows[:, 7] for split, rows in x.items()}
    curves = numeric.sweep(x, y, 5)
    best_r2 = curves.groupby(["method", "condition"]).test.max()
    assert best_r2["PLS", "real"] > 0.99 > 0.8 > best_r2["PCA", "real"]
    assert best_r2.drop("real", level=1).max() < 0.05
    pd.testing.assert_frame_equal(curves, numeric.sweep(x, y, 5))


def test_components_needed_returns_smallest_k_for_each_fraction():
    assert numeric.components_needed([0.1, 0.5, 0.78, 0.8, 0.7]).iloc[0].tolist() == [4, 3, 3, 3, 3, 2, 2]
