"""Load the study's data sets: classification tasks, and pairs of hypotheses with and without a negation."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kit import data
from kit.data import sources, tables
from kit.studies.contrastive import biographies

type Example = str | tuple[str, str]  # a text, or a pair of texts

_MAX_LABELS = 1000
_DEFAULT_SHARES = (0.6, 0.2)  # of train and dev


@dataclass(frozen=True)
class Task:
    """A task holds texts, or pairs of texts, and any labels, in three splits that share no first text.

    Attributes:
        name: The data set's name, or its file's stem.
        splits: The "train", "dev" and "test" tables. Their columns are `text`, `pair` if there is a second text,
            `label`, and the source's other columns.
        labels: The class names, sorted. The list is empty if the texts are unlabelled.
        planted: The pairs of classes that gender separates by construction, which only "biographies" has.
        preview: The source's first rows as they were read, under the names of the columns that were used.
    """

    name: str
    splits: data.Splits
    labels: list[str]
    planted: Sequence[tuple[str, str]] = ()
    preview: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def counts(self) -> pd.DataFrame:
        """The counts of each split's `rows`, and those that are `unlabelled`, `in an earlier split` or `used`."""
        return self.splits.counts

    @property
    def paired(self) -> bool:
        """Whether each example is a pair of texts."""
        return "pair" in self.splits.test

    def inputs(self, split: str) -> list[Example]:
        """List a split's examples in the format that a classifier takes.

        Args:
            split: "train", "dev" or "test".

        Returns:
            A string for each row, or a tuple of two if the task is `paired`.
        """
        table = self.splits[split]
        return list(zip(table.text, table.pair, strict=True)) if self.paired else list(table.text)

    def classes(self, split: str, labels: Sequence[str]) -> NDArray[np.intp]:
        """Convert a split's labels to a model's class indices.

        Args:
            split: "train", "dev" or "test".
            labels: The model's labels, which must include all of the task's. Case and punctuation may differ.

        Returns:
            Each row's index into `labels`, of shape [n].
        """
        self.require_labels("A comparison with the true classes")
        indices = match_labels(self.labels, labels)
        return np.array([indices[label] for label in self.splits[split].label])

    def require_labels(self, purpose: str) -> None:
        """Raise `ValueError` if the texts are unlabelled.

        Args:
            purpose: What needs the labels, as the subject of the error's sentence.
        """
        if not self.labels:
            raise ValueError(
                f"{purpose} needs labels, and {self.name} has none; set label to the column that has them."
            )


def load_task(
    source: sources.Source = "biographies",
    *,
    text: str | Sequence[str] | None = None,
    label: str | Literal[False] | None = None,
    missing: tables.Missing = None,
    rename: Mapping[str | int, str] | None = None,
    sizes: Sequence[int | None] = (None, None, None),
    shares: tuple[float, float] | None = None,
    seed: int = 0,
) -> Task:
    """Load a classification task and split it, dropping unlabelled rows and texts that occur in an earlier split.

    Args:
        source: "biographies", "biographies/unskewed", "nli", "mnli", "bios", or a table, as for `kit.data.read_table`.
        text: The table's text column, or two columns for pairs, as in `kit.data.read_labelled`.
        label: The table's label column, or False if the texts are unlabelled. A table without labels keeps every row.
        missing: The label, or a list of labels, that marks a text as unlabelled, as in `kit.data.read_labelled`.
        rename: Maps the table's labels to the model's.
        sizes: The maximum numbers of train, dev and test rows. None keeps every row, or generates 2,000 biographies.
        shares: The fractions of a table's texts that go to train and to dev. None selects (0.6, 0.2), or (0, 0) for
            unlabelled texts, which are thus all in test. "mnli" and the generated biographies have their own splits.
        seed: Seeds the split, and the generated biographies.

    Returns:
        The task. Rows with the same first text, such as a premise's hypotheses, are in the same split.

    Example:
        >>> task = kit.studies.contrastive.load_task("nli", sizes=(90, 30, 30))
        >>> task.labels, task.counts.used.tolist()
        (['contradiction', 'entailment', 'neutral'], [90, 30, 30])
    """
    data.splits.check_split_sizes(sizes)
    dataset_name = sources.resolve_dataset_name(source)
    if dataset_name in ("biographies", "biographies/unskewed"):
        partitions = [
            biographies.generate_biographies(size or 2000, skewed=dataset_name == "biographies", seed=3 * seed + index)
            for index, size in enumerate(sizes)
        ]
        table, shares = partitions[0], _DEFAULT_SHARES
    elif dataset_name == "mnli":
        table, shares = data.read_labelled(data.fetch("mnli/train.jsonl")), _DEFAULT_SHARES
        held_out = _partition_by_text(data.read_labelled(data.fetch("mnli/dev_matched.jsonl")), (0, 0.5), seed)
        partitions = [_partition_by_text(table, (1, 0), seed).train, held_out.dev, held_out.test]
    else:
        source = data.fetch("bios/bios.jsonl") if dataset_name == "bios" else source
        table = data.read_labelled(source, text, label, missing=missing)
        shares = shares or (_DEFAULT_SHARES if table.label.notna().any() else (0, 0))
        partitions = list(_partition_by_text(table, shares, seed).values())

    splits = data.split(
        [_rename_labels(partition, rename or {}) for partition in partitions],
        key="text",
        required_columns=["label"] if table.label.notna().any() else [],
        incomplete_name="unlabelled",
    )
    name = dataset_name or (Path(source).stem if isinstance(source, str | os.PathLike) else "table")
    for split, share in zip(splits, (*shares, 1), strict=True):
        if share > 0 and splits[split].empty:  # test is always needed
            raise ValueError(f"{name} leaves no usable row for the {split} split; add more texts.")
    labels = sorted({label for partition in splits.values() for label in partition.label.dropna()})
    if len(labels) > _MAX_LABELS:
        raise ValueError(f"{name} has {len(labels)} labels, past the limit of {_MAX_LABELS}; check `label`.")
    planted = biographies.PLANTED if dataset_name == "biographies" else ()
    return Task(name, splits.truncate(sizes), labels, planted, data.preview(table))


def load_negations(source: sources.Source = "negations") -> pd.DataFrame:
    """Load inference pairs whose hypothesis has a paraphrase with a negation word.

    Args:
        source: The bundled "negations", the authors' "negation", or a table with columns `premise`, `hypothesis`,
            `negated` and `label`. Without that last column, every `label` is "all".

    Returns:
        Those four columns and `control`, which rewords the hypothesis without negating it. In the authors' data,
        `label` is their own model's prediction, and an extra column, `gold`, has the annotators' label.
    """
    if sources.resolve_dataset_name(source) == "negation":
        pairs = pd.concat(map(_read_paper_negations, ["entailment", "neutral"]), ignore_index=True)
    else:
        table = tables.SourceTable.read(source).strip_cells()
        headers = {name: table.require_column(name) for name in ("premise", "hypothesis", "negated")}
        if label_column := table.find_column("label", "gold_label"):
            headers["label"] = label_column
        cells = {name: table.get_non_null_column(header).map(str) for name, header in headers.items()}
        pairs = pd.DataFrame(cells).reset_index(drop=True)
        pairs["label"] = tables.normalize_labels(pairs.label).str.casefold() if label_column else "all"
        pairs.attrs = {"columns": headers}
    return pairs.assign(control=[re.sub(r"[.!\s]*$", ", in fact.", text, count=1) for text in pairs.hypothesis])


def match_labels(task_labels: Sequence[str], model_labels: Sequence[str]) -> dict[str, int]:
    """Map each task label to its index in `model_labels`, by name. A numeric label is never read as an index."""
    indices = {}
    for label in task_labels:
        exact_matches = [index for index, name in enumerate(model_labels) if name == label]
        matches = exact_matches or [
            index for index, name in enumerate(model_labels) if _normalize_label(name) == _normalize_label(label)
        ]
        if len(matches) != 1:
            raise ValueError(
                f"The label {label!r} is not one of the model's: {', '.join(model_labels)}. Map your labels to those "
                "with `rename`, or fit a new head with training='head'."
            )
        indices[label] = matches[0]
    return indices


def _normalize_label(label: str) -> str:
    """Remove case and punctuation, except from numbers, so that "-1" differs from "1"."""
    return tables.normalize_name(label) if any(map(str.isalpha, label)) else label


def _partition_by_text(table: pd.DataFrame, fractions: tuple[float, float], seed: int) -> data.Splits:
    """Assign all rows, unlabelled ones too, to random splits. Rows with the same first text stay together."""
    return data.split(table, key="text", seed=seed, shares=fractions, grouped=True, required_columns=["text"])


def _rename_labels(table: pd.DataFrame, rename: Mapping[str | int, str]) -> pd.DataFrame:
    new_labels = {tables.normalize_cell(label).casefold(): str(new_label) for label, new_label in rename.items()}
    return table.assign(
        label=table.label.map(lambda label: new_labels.get(label.casefold(), label), na_action="ignore")
    )


def _read_paper_negations(label: str) -> pd.DataFrame:
    original, negated = (
        data.read_labelled(data.fetch(f"negation/{label}{suffix}.jsonl")) for suffix in ("", "_with_negation")
    )
    if list(original.text) != list(negated.text):
        raise ValueError(f"negation/{label}.jsonl and {label}_with_negation.jsonl must have the same premises.")
    return pd.DataFrame(
        {
            "premise": original.text,
            "hypothesis": original.pair,
            "negated": negated.pair,
            "label": label,
            "gold": original.label,
        }
    )
