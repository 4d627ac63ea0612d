"""Assign a property's entities to folds: one fixed split for a large table, and nested folds for a small one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kit.data.splits import SPLIT_NAMES, assign_folds, normalize_key
from kit.studies.numeric.properties import MIN_ROW_COUNTS, Property, is_small_table

type Indices = NDArray[np.intp]

_DEFAULT_FOLD_COUNT = 5


class Fold(NamedTuple):
    """A fold holds the row indices with which one probe is selected, fitted and tested.

    Attributes:
        train: The rows to fit the selected probe on.
        test: The rows to report on, whose names occur in no other attribute.
        dev_splits: Pairs of rows (to fit on, to choose settings on), which share no name.
    """

    train: Indices
    test: Indices
    dev_splits: Sequence[tuple[Indices, Indices]]


@dataclass(frozen=True)
class Folds:
    """The entities and their folds. Iterating gives each `Fold`, and a fixed split is the case of one fold.

    Attributes:
        rows: Each entity's `label` and `value`, and the `fold` that holds it out, which is 0 with a fixed split.
        folds: The folds, whose indices refer to `rows`.
        counts: The number of rows in each split, with a column for each fold if there are several.
    """

    rows: pd.DataFrame
    folds: Sequence[Fold]
    counts: pd.DataFrame

    def __iter__(self) -> Iterator[Fold]:
        return iter(self.folds)

    def __len__(self) -> int:
        return len(self.folds)

    @property
    def test(self) -> Indices:
        """The rows that are reported on, in the order of the folds."""
        return np.concatenate([fold.test for fold in self])

    def get_rotating_splits(self) -> list[tuple[Indices, Indices]]:
        """Select one dev split per fold, for an experiment that is too costly to repeat on all of them.

        Returns:
            Each fold's (train, dev) rows. Its dev rows are from the next fold, so no two folds choose on the same rows.
        """
        return [fold.dev_splits[index % len(fold.dev_splits)] for index, fold in enumerate(self)]


def create_folds(prop: Property, fold_count: int | None = None, *, dev_fold_count: int = 1) -> Folds:
    """Plan the evaluation of a property, with nested cross-validation if its table is small.

    Each fold in turn is the test split, and each of the others in turn is its dev split. The folds are stratified by
    value, and all rows of one name are in one fold. The `seed` and `sizes` given to `load_property` apply: the train
    and dev sizes to each fold, and the test size to all folds together.

    Args:
        prop: The property.
        fold_count: The number of folds, at least 3, or 1 for the property's own train, dev and test splits. By default
            it is 5 for a table of fewer than 1,000 distinct names, and 1 otherwise.
        dev_fold_count: With a fixed split, the number of folds into which the train and dev rows are pooled and cut,
            so that settings are cross-validated on both. Each fit keeps to the train size. 1 selects the dev split.

    Returns:
        The folds.

    Example:
        >>> table = kit.data.read_entities("people", value="birth_year")[:100]
        >>> folds = kit.studies.numeric.create_folds(kit.studies.numeric.load_property(table))
        >>> [(len(fold.train), len(fold.test)) for fold in folds]
        [(80, 20), (80, 20), (80, 20), (80, 20), (80, 20)]
    """
    rng = np.random.default_rng(prop.seed)
    rows = prop.table.dropna().sample(frac=1, random_state=rng, ignore_index=True)
    if fold_count is None:
        fold_count = _DEFAULT_FOLD_COUNT if is_small_table(prop.table) else 1
    if fold_count != 1:
        rows["fold"] = _assign_stratified_folds(rows, fold_count, "fold_count")
        return _create_nested_folds(prop, rows, fold_count)

    folds = create_single_fold(prop, prop.counts)
    if dev_fold_count == 1:
        return folds
    pooled_rows = folds.rows.drop(folds.test)  # the train rows and then the dev rows, indexed from 0
    dev_folds = _assign_stratified_folds(pooled_rows, dev_fold_count, "dev_fold_count")
    train_size = prop.sizes[0]
    dev_splits = [
        (np.flatnonzero(dev_folds != index)[:train_size], np.flatnonzero(dev_folds == index))
        for index in range(dev_fold_count)
    ]
    return replace(folds, folds=[Fold(np.arange(len(pooled_rows))[:train_size], folds.test, dev_splits)])


def create_shared_folds(props: Sequence[Property], fold_count: int | None = None) -> list[Folds]:
    """Plan the evaluation of several properties, so that a fold's test entities are held out from all of them.

    Args:
        props: The result of `load_properties`.
        fold_count: As in `create_folds`. By default, all tables are cross-validated if any of them is small.

    Returns:
        Each property's folds. A name has the same fold in all of them, which is its fold in the smallest table.
    """
    if fold_count is None:
        fold_count = _DEFAULT_FOLD_COUNT if any(is_small_table(prop.table) for prop in props) else 1
    separate_folds = [create_folds(prop, fold_count) for prop in props]
    if fold_count == 1 or not props:
        return separate_folds
    tables = [folds.rows for folds in separate_folds]
    all_rows = pd.concat(sorted(tables, key=len), ignore_index=True)
    fold_by_key = all_rows["fold"].groupby(all_rows["label"].map(normalize_key)).first()
    return [
        _create_nested_folds(prop, rows.assign(fold=rows["label"].map(normalize_key).map(fold_by_key)), fold_count)
        for prop, rows in zip(props, tables, strict=True)
    ]


def _assign_stratified_folds(rows: pd.DataFrame, fold_count: int, parameter_name: str) -> pd.Series:
    """Return the fold of each of the shuffled `rows`. An error refers to `fold_count` as `parameter_name`."""
    keys = rows["label"].map(normalize_key)
    max_fold_count = keys.nunique() // MIN_ROW_COUNTS["test"]
    if not 3 <= fold_count <= max_fold_count:
        raise ValueError(
            f"With {keys.nunique()} distinct names, {parameter_name} must be 1 or from 3 to {max_fold_count}, "
            f"got {parameter_name}={fold_count}."
        )
    # Each run of `fold_count` names that are adjacent in value is spread over all folds, in random order.
    strata = (rows["value"].groupby(keys, sort=False).median().rank(method="first") - 1) // fold_count
    ordered_keys = strata.sort_values(kind="stable").index.to_series()
    return keys.map(pd.Series(assign_folds(ordered_keys, fold_count), ordered_keys))


def _create_nested_folds(prop: Property, rows: pd.DataFrame, fold_count: int) -> Folds:
    """Return the folds that the column `fold` of `rows` defines, truncated to `prop.sizes`."""
    keys = rows["label"].map(normalize_key)
    train_size, dev_size, test_size = prop.sizes
    fold_test_size = test_size and max(test_size // fold_count, 1)
    folds = []
    for test_fold in range(fold_count):
        is_train = rows["fold"] != test_fold
        devs = [np.flatnonzero(rows["fold"] == index)[:dev_size] for index in range(fold_count) if index != test_fold]
        dev_splits = [(np.flatnonzero(is_train & ~keys.isin(keys[dev]))[:train_size], dev) for dev in devs]
        folds.append(
            Fold(np.flatnonzero(is_train)[:train_size], np.flatnonzero(~is_train)[:fold_test_size], dev_splits)
        )
    counts = {
        f"fold {index}": [len(fold.train), len(fold.dev_splits[0][1]), len(fold.test), len(prop.table) - len(rows)]
        for index, fold in enumerate(folds)
    }
    return Folds(rows, folds, pd.DataFrame(counts, index=["train, including dev", "dev", "test", "incomplete"]))


def create_single_fold(tables: Mapping[str, pd.DataFrame], counts: pd.DataFrame) -> Folds:
    """Return the train, dev and test `tables` as one fold."""
    rows = pd.concat([tables[split] for split in SPLIT_NAMES], ignore_index=True).assign(fold=0)
    train, dev, test = np.split(np.arange(len(rows)), np.cumsum([len(tables["train"]), len(tables["dev"])]))
    return Folds(rows, [Fold(train, test, [(train, dev)])], counts)
