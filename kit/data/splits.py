"""Train, dev and test splits that share no key, and cross-validation folds."""

import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import regex
from numpy.typing import NDArray

from kit import hashing

SPLIT_NAMES = ("train", "dev", "test")
_OVERLAP_COLUMN = "in an earlier split"
_IGNORED = r"(?:(?![#%*/])[\p{P}\p{Cf}\s])++"  # punctuation other than operators, format characters and whitespace
_KEY_SUBSTITUTIONS = (
    (regex.compile(r"(?<!\p{L})-(?= ?\d)"), "\N{MINUS SIGN}"),  # so that -5 differs from 5
    (regex.compile(rf"(?<=\d){_IGNORED}(?=\d)"), "|"),  # so that 1.5 differs from 15
    (regex.compile(_IGNORED), ""),
)


class UnknownSplitError(KeyError, ValueError):
    """A split name is invalid: a missing key of `Splits`, and a bad argument to the function that looked it up."""

    __str__ = Exception.__str__  # that of KeyError puts the message in quotes


@dataclass(frozen=True)
class Splits(Mapping[str, pd.DataFrame]):
    """The train, dev and test tables, as attributes and as a read-only mapping from those names.

    Attributes:
        train: The rows to fit on.
        dev: The rows to choose settings on.
        test: The rows to report on.
        counts: One row per split, with the number of `rows` assigned to it, of those dropped as `incomplete` or for
            being `in an earlier split`, and of those `used`.
    """

    train: pd.DataFrame
    dev: pd.DataFrame
    test: pd.DataFrame
    counts: pd.DataFrame

    def __getitem__(self, split: str) -> pd.DataFrame:
        if split not in SPLIT_NAMES:
            raise UnknownSplitError(f"Unknown split {split!r}; choose from {', '.join(SPLIT_NAMES)}.")
        return getattr(self, split)

    def __iter__(self) -> Iterator[str]:
        return iter(SPLIT_NAMES)

    def __len__(self) -> int:
        return len(SPLIT_NAMES)

    def map[T](self, function: Callable[[pd.DataFrame], T]) -> dict[str, T]:
        """Apply a function to each of the three tables.

        Args:
            function: Takes one split's table.

        Returns:
            The function's results, by split name.
        """
        return {name: function(table) for name, table in self.items()}

    def truncate(self, sizes: Sequence[int | None]) -> Self:
        """Keep only the first rows of each split.

        Args:
            sizes: The maximum numbers of train, dev and test rows. None keeps every row of that split.

        Returns:
            A copy in which each table is indexed from 0, and the `used` counts are updated.
        """
        check_split_sizes(sizes)
        tables = {name: self[name][:size].reset_index(drop=True) for name, size in zip(self, sizes, strict=True)}
        counts = self.counts.copy()
        counts.loc[list(tables), "used"] = [len(table) for table in tables.values()]
        return replace(self, **tables, counts=counts)

    def exclude_keys(self, split: str, excluded: Collection[str], key: str = "label") -> Self:
        """Drop the rows of one split whose key is used elsewhere, such as in another table's train split.

        Args:
            split: The split to drop rows from.
            excluded: The keys to drop, compared as `split` compares them.
            key: The column that holds the keys.

        Returns:
            A copy whose `counts` have the dropped rows under `in an earlier split`.
        """
        is_excluded = _normalize_keys(self[split][key]).isin(_normalize_keys(pd.Series(list(excluded))))
        table = self[split][~is_excluded].reset_index(drop=True)
        counts = self.counts.copy()
        counts.loc[split, _OVERLAP_COLUMN] += is_excluded.sum()
        counts.loc[split, "used"] = len(table)
        return replace(self, **{split: table}, counts=counts)


def split(
    table: pd.DataFrame | Sequence[pd.DataFrame],
    *,
    key: str = "label",
    seed: int = 0,
    sizes: Sequence[int | None] = (None, None, None),
    shares: tuple[float, float] = (0.6, 0.2),
    grouped: bool = False,
    required_columns: Sequence[str] | None = None,
    incomplete_name: str = "incomplete",
) -> Splits:
    """Split a table at random into train, dev and test rows that share no key.

    Incomplete rows are dropped, as are rows whose key is in an earlier split, and both are counted. The shuffle depends
    only on the seed and the row number, so different columns of one table are split identically.

    Args:
        table: The rows to split, or the train, dev and test tables if they are already separate.
        key: The column that identifies a row. Case, whitespace, punctuation and Unicode form are ignored.
        seed: The seed of the shuffle.
        sizes: The maximum numbers of train, dev and test rows. None keeps every row of that split.
        shares: The fractions of the rows that go to train and to dev. The remainder goes to test.
        grouped: Whether to shuffle distinct keys in place of rows, so that the rows of one key stay together.
        required_columns: The columns in which a null makes a row incomplete. By default, all of them.
        incomplete_name: The name of the column of `counts` that counts the incomplete rows.

    Returns:
        The three tables, each indexed from 0, and the counts.

    Example:
        >>> people = kit.data.read_entities("people", value="birth_year")
        >>> splits = kit.data.split(people, sizes=(300, 50, 100))
        >>> splits.map(len)
        {'train': 300, 'dev': 50, 'test': 100}
    """
    if isinstance(table, pd.DataFrame):
        table = _partition_rows(table, shares, seed, key if grouped else None)
    tables, counts = {}, {}
    earlier_keys: set[str] = set()
    for name, assigned in zip(SPLIT_NAMES, table, strict=True):
        complete = assigned.dropna(subset=required_columns)
        keys = _normalize_keys(complete[key])
        tables[name] = complete[~keys.isin(earlier_keys)]
        earlier_keys.update(keys)
        counts[name] = {
            "rows": len(assigned),
            incomplete_name: len(assigned) - len(complete),
            _OVERLAP_COLUMN: len(complete) - len(tables[name]),
            "used": len(tables[name]),
        }
    return Splits(**tables, counts=pd.DataFrame(counts).T).truncate(sizes)


def assign_folds(groups: pd.Series, fold_count: int) -> NDArray[np.intp]:
    """Return each row's fold, [n_rows]. Groups are assigned to folds round-robin, in order of first appearance."""
    return pd.factorize(_normalize_keys(groups))[0] % fold_count


def normalize_key(text: str) -> str:
    """Return a key that is equal for texts that differ only in case, whitespace, punctuation or Unicode form."""
    key = unicodedata.normalize("NFKC", unicodedata.normalize("NFKD", text).casefold())
    for pattern, replacement in _KEY_SUBSTITUTIONS:
        key = pattern.sub(replacement, key)
    return key


def check_split_sizes(sizes: Sequence[int | None]) -> None:
    """Raise `ValueError` unless each of `sizes` is None or positive."""
    if any(size is not None and size < 1 for size in sizes):
        raise ValueError(f"Split sizes must be at least 1, got sizes={list(sizes)}.")


def _partition_rows(
    table: pd.DataFrame, shares: tuple[float, float], seed: int, group_column: str | None
) -> list[pd.DataFrame]:
    """Shuffle the groups and cut them into three. Without a `group_column`, each row is its own group."""
    group_ids = range(len(table)) if group_column is None else pd.factorize(_normalize_keys(table[group_column]))[0]
    shuffled = sorted(set(map(int, group_ids)), key=lambda group_id: hashing.compute_hash([seed, group_id]))
    train_end = round(shares[0] * len(shuffled))
    dev_end = round(sum(shares) * len(shuffled))
    row_indices = pd.Series(range(len(table)), index=group_ids)
    return [
        table.iloc[row_indices.loc[groups]]
        for groups in (shuffled[:train_end], shuffled[train_end:dev_end], shuffled[dev_end:])
    ]


def _normalize_keys(keys: pd.Series) -> pd.Series:
    """Apply `normalize_key` to each key, except to one that is all punctuation."""
    return keys.map(lambda key: normalize_key(str(key)) or str(key))
