import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kit.data import read_entities, split
from kit.data.splits import assign_folds


@pytest.fixture
def splits():
    return split([pd.DataFrame({"label": list(labels)}) for labels in ("abc", "Ade", "fGhb")])


@given(
    st.lists(st.tuples(st.sampled_from("abcdefgABC"), st.sampled_from([1.0, 2.0, np.nan])), min_size=5),
    st.integers(0, 9),
)
def test_split_has_disjoint_keys_and_counts_every_row(rows, seed):
    splits = split(pd.DataFrame(rows, columns=["label", "value"]), seed=seed)
    names = [set(table.label.str.lower()) for table in (splits.train, splits.dev, splits.test)]
    assert sum(map(len, names)) == len(set.union(*names))
    assert splits.counts.rows.sum() == splits.counts.drop(columns="rows").sum().sum() == len(rows)


def test_split_of_a_bundled_table_depends_only_on_the_seed():
    born, died = (read_entities("people", value=column) for column in ("birth_year", "death_year"))
    assert len(born) >= 800
    assert len(read_entities("places", value="population")) >= 1000
    assert born.label.is_unique
    assert (died.value - born.value).between(10, 110).all()
    assert split(born).test.label.tolist() == split(died).test.label.tolist() != split(born, seed=1).test.label.tolist()


def test_splits_is_a_mapping_of_its_three_tables(splits):
    assert splits["dev"] is splits.dev
    assert splits.map(lambda table: "".join(table.label)) == {"train": "abc", "dev": "de", "test": "fGh"}
    assert "counts" not in splits
    with pytest.raises(ValueError, match="Unknown split 'validation'; choose from train, dev, test"):
        splits["validation"]


def test_exclude_keys_and_truncate_update_a_copy_of_the_counts(splits):
    reduced = splits.exclude_keys("test", ["F", "g", "z"]).truncate((2, None, 5))
    assert reduced.test.label.to_dict() == {0: "h"}
    assert reduced.counts.to_numpy().tolist() == [[3, 0, 0, 2], [3, 0, 1, 2], [4, 0, 3, 1]]
    assert splits.counts.to_numpy().tolist() == [[3, 0, 0, 3], [3, 0, 1, 2], [4, 0, 1, 3]]


def test_split_rejects_a_size_below_one():
    with pytest.raises(ValueError, match=r"sizes=\[1, 0, None\]"):
        split(pd.DataFrame({"label": list("abcde")}), sizes=(1, 0, None))


def test_grouped_split_keeps_the_rows_of_a_key_together():
    table = pd.DataFrame({"label": list("abcdeABCDEabcde")})
    splits = split(table, grouped=True, seed=3)
    distinct = split(table[:5], seed=3)
    for name, rows in splits.items():
        assert "".join(rows.label) == "".join(key + key.upper() + key for key in distinct[name].label)


@pytest.mark.parametrize(
    "variant", ["ZOË’S CAFÉ, NO. 5!", "Zoe\u0308s  cafe\u0301\nno 5", "Ｚoë's ca\u00adfé (no.\u00a05)", "zoëscaféno5"]
)
def test_split_treats_spelling_variants_as_one_key(variant):
    labels = ["Zoë's café no 5", variant, variant]
    splits = split([pd.DataFrame({"label": [label]}) for label in labels])
    assert splits.map(len) == {"train": 1, "dev": 0, "test": 0}
    assert sorted(split(pd.DataFrame({"label": labels}), grouped=True).map(len).values()) == [0, 0, 3]
    assert assign_folds(pd.Series(labels), 3).tolist() == [0, 0, 0]
    assert splits.exclude_keys("train", [variant]).train.empty


@pytest.mark.parametrize("labels", [("C", "C#", "C++"), ("15", "1.5", "-15"), ("कल", "काल", "किल"), ("?", "!", "😀")])
def test_split_distinguishes_keys_that_differ_in_meaning(labels):
    assert split([pd.DataFrame({"label": [label]}) for label in labels]).counts.used.tolist() == [1, 1, 1]


def test_split_drops_only_rows_that_lack_a_required_column():
    table = pd.DataFrame({"text": list("abc"), "label": ["x", None, "y"], "note": None})
    splits = split(table, key="text", shares=(1, 0), required_columns=["label"], incomplete_name="unlabelled")
    assert splits.counts.loc["train"].to_dict() == {"rows": 3, "unlabelled": 1, "in an earlier split": 0, "used": 2}


def test_assign_folds_gives_each_group_one_fold():
    assert assign_folds(pd.Series(list("ccabca")), 2).tolist() == [0, 0, 1, 0, 0, 1]


def test_unknown_split_message_has_no_enclosing_quotes(splits):
    with pytest.raises(KeyError, match=r"^Unknown split 'validation'; choose from train, dev, test\.$"):
        splits["validation"]
