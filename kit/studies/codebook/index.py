"""An on-disk index of the codes that are active on each token of a corpus, at two bytes per active code."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from kit import cache, hooks, progress, store
from kit.studies.codebook.codes import Code, parse_site_name
from kit.studies.codebook.compilation import resolve_code
from kit.studies.codebook.corpus import Corpus, IntArray, compute_block_offsets
from kit.studies.codebook.model import CodebookModel

_CHUNK_TOKENS = 2**20  # read from the file at a time, which bounds the memory of a search


class CodeIndex:
    """An index records which codes fire on each token of a corpus, and is cached in memory-mapped files.

    `ids[site]` is [groups, tokens, k]. `counts[site]` is [groups, codes], and holds the number of tokens on which each
    code fires.

    Args:
        model: A model without interventions or other edits.
        corpus: The tokens to index, from the model's own tokenizer.
        chunks: Precomputed ids to index instead of running the model. Each is [tokens, groups, k] by site.

    Example:
        >>> cb = kit.studies.codebook
        >>> model = cb.attach(lm, ["blocks.0.hook_resid_pre"], n_codes=512, k=1)
        >>> index = cb.CodeIndex(model, cb.Corpus.from_texts(lm, ["A dragon slept.", "The dragon woke."]))
        >>> best = index.search("dragon", min_count=2).iloc[0]
        >>> float(best.precision), index.firing(best.code).tolist()
        (1.0, [2, 7])
    """

    def __init__(
        self, model: CodebookModel, corpus: Corpus, chunks: Iterable[Mapping[str, IntArray]] | None = None
    ) -> None:
        if chunks is None and model.has_other_edits:
            raise ValueError("An index holds a model's own codes, so model cannot have interventions or other edits.")
        self.model, self.corpus = model, corpus
        fingerprint = None  # no key covers `chunks`
        if chunks is None:
            check_tokenizer(model, corpus)
            fingerprint = model.fingerprint()
        self.ids, self.counts = cache.load_or_compute(
            cache.get_cache_path("indexes", fingerprint, corpus.ids, corpus.starts) if fingerprint else None,
            write=lambda directory: self._write_arrays(directory, self._record_codes() if chunks is None else chunks),
            read=self._read_arrays,
        )

    def __repr__(self) -> str:
        return f"CodeIndex({self.corpus!r}, {sum(ids.nbytes for ids in self.ids.values()) / 1e6:.0f} MB)"

    def usage(self) -> pd.DataFrame:
        """Summarise how evenly each codebook's codes are used.

        Returns:
            One row per `layer`, `place` and `head`. `used` is the fraction of the codes that ever fire, and
            `effective codes` is the exponential of the entropy of their counts.
        """
        from scipy.stats import entropy

        rows = [
            (*parse_site_name(site), head, (counts > 0).mean(), np.exp(entropy(counts)))
            for site, site_counts in self.counts.items()
            for head, counts in enumerate(site_counts)
        ]
        return pd.DataFrame(rows, columns=["layer", "place", "head", "used", "effective codes"])

    def firing(self, code: Code, slots: int | None = None) -> IntArray:
        """Find the tokens on which a code is active.

        Args:
            code: The code.
            slots: Consider only this many of the best slots. The default is all of them.

        Returns:
            Sorted token indices.
        """
        site, code = resolve_code(self.model.codebooks, code)
        ids = self.ids[site][code.head, :, :slots]  # [tokens, slots]
        return np.flatnonzero(ids == code.code) // ids.shape[1]

    def contexts(
        self, code: Code, n: int = 8, *, window: int = 10, slots: int | None = None, seed: int = 0
    ) -> list[list[tuple[str, bool]]]:
        """Sample passages in which a code fires, at most one per block.

        Args:
            code: The code.
            n: The maximum number of passages.
            window: The number of tokens on each side of the sampled one.
            slots: As in `firing`.
            seed: Seeds the sample.

        Returns:
            For each passage, each token's text and whether the code fires on it, as `kit.views.Highlights` takes them.
        """
        active = np.random.default_rng(seed).permutation(self.firing(code, slots))
        blocks = pd.Series(self.corpus.get_block_indices(active), index=active).drop_duplicates()
        passages = []
        for center, block in blocks.head(n).items():
            start, end = self.corpus.starts[block : block + 2]
            tokens = range(max(center - window, start + 1), min(center + window + 1, end))
            passages.append(
                list(zip(map(self.corpus.get_token_text, tokens), np.isin(tokens, active).tolist(), strict=True))
            )
        return passages

    def search(
        self,
        pattern: str,
        *,
        min_precision: float = 0.5,
        min_recall: float = 0.01,
        min_count: int = 3,
        per_codebook: int = 5,
    ) -> pd.DataFrame:
        """Find the codes that fire on the matches of a regular expression.

        Args:
            pattern: As in `Corpus.find`.
            min_precision: As in `codes_for`.
            min_recall: As in `codes_for`.
            min_count: As in `codes_for`.
            per_codebook: As in `codes_for`.

        Returns:
            The table of `codes_for`.
        """
        return self.codes_for(
            self._find_matches(pattern),
            min_precision=min_precision,
            min_recall=min_recall,
            min_count=min_count,
            per_codebook=per_codebook,
        )

    def topic_codes(
        self,
        pattern: str,
        *,
        min_blocks: int = 2,
        min_precision: float = 0.3,
        min_recall: float = 0.01,
        min_count: int = 3,
        per_codebook: int = 8,
    ) -> pd.DataFrame:
        """Find the codes that fire from a topic's first mention in a block to the end of that block.

        Args:
            pattern: A regular expression for the topic's words.
            min_blocks: Raise `ValueError` if fewer blocks mention the topic.
            min_precision: As in `codes_for`.
            min_recall: As in `codes_for`.
            min_count: As in `codes_for`.
            per_codebook: As in `codes_for`.

        Returns:
            The table of `codes_for`.
        """
        matches = self._find_matches(pattern)
        blocks, first_indices = np.unique(self.corpus.get_block_indices(matches), return_index=True)
        if len(blocks) < min_blocks:
            raise ValueError(
                f"The corpus has pattern={pattern!r} in only {len(blocks)} of its blocks, fewer than {min_blocks=}."
            )
        spans = list(map(np.arange, matches[first_indices], self.corpus.starts[blocks + 1]))
        return self.codes_for(
            np.concatenate(spans),
            min_precision=min_precision,
            min_recall=min_recall,
            min_count=min_count,
            per_codebook=per_codebook,
        )

    def block_codes(
        self,
        block: int,
        *,
        min_precision: float = 0.01,
        min_recall: float = 0.2,
        min_count: int = 3,
        per_codebook: int = 8,
    ) -> pd.DataFrame:
        """Find the codes that fire throughout one block, which are the paper's candidates for a topic.

        Args:
            block: The block's index in the corpus.
            min_precision: As in `codes_for`.
            min_recall: As in `codes_for`.
            min_count: As in `codes_for`.
            per_codebook: As in `codes_for`.

        Returns:
            The table of `codes_for`.
        """
        return self.codes_for(
            self.corpus.starts[block] + np.arange(1, len(self.corpus[block])),
            min_precision=min_precision,
            min_recall=min_recall,
            min_count=min_count,
            per_codebook=per_codebook,
        )

    def codes_for(
        self,
        positive_indices: IntArray,
        *,
        min_precision: float = 0.01,
        min_recall: float = 0.01,
        min_count: int = 3,
        per_codebook: int = 8,
        by_f1: bool = False,
    ) -> pd.DataFrame:
        """Rank codes as detectors of a set of tokens.

        Args:
            positive_indices: The indices of the tokens to detect.
            min_precision: Keep codes whose precision is above this.
            min_recall: Keep codes whose recall is above this.
            min_count: Keep codes that fire on at least this many tokens of the corpus.
            per_codebook: The maximum number of codes from one head of one site.
            by_f1: Rank by the harmonic mean of precision and recall instead of by precision, and add it as `f1`.

        Returns:
            One row per `code`, with its `precision`, `recall` and `count` of firings, best first.
        """
        chunks = np.split(positive_indices, range(_CHUNK_TOKENS, len(positive_indices), _CHUNK_TOKENS))
        rows, positive_count = [], max(len(positive_indices), 1)
        for site, ids in self.ids.items():
            for head, counts in enumerate(self.counts[site]):
                true_positives = sum(_count_codes(ids[head][chunk], len(counts)) for chunk in chunks)  # [codes]
                precision, recall = true_positives / counts.clip(min=1), np.divide(true_positives, positive_count)
                scores = 2 * true_positives / (counts + positive_count) if by_f1 else precision
                eligible = np.flatnonzero((precision > min_precision) & (recall > min_recall) & (counts >= min_count))
                ranked = eligible[np.lexsort((-recall[eligible], -scores[eligible]))]
                rows += [
                    (
                        self.model.create_code(site, head, code),
                        precision[code],
                        recall[code],
                        counts[code],
                        scores[code],
                    )
                    for code in ranked[:per_codebook].tolist()
                ]
        table = pd.DataFrame(rows, columns=["code", "precision", "recall", "count", "score"])
        table = table.sort_values(["score", "recall"], ascending=False, kind="stable", ignore_index=True)
        return table.rename(columns={"score": "f1"}) if by_f1 else table.drop(columns="score")

    def _find_matches(self, pattern: str) -> IntArray:
        if not len(matches := self.corpus.find(pattern)):
            raise ValueError(f"Nothing in the corpus's {len(self.corpus.ids):,} tokens matches pattern={pattern!r}.")
        return matches

    def _record_codes(self) -> Iterator[dict[str, IntArray]]:
        """Run the model over the corpus, and yield consecutive chunks of ids [tokens, groups, k] by site."""
        batch_size = max(1, 4 * self.model.batch_tokens // int(np.diff(self.corpus.starts).max()))
        with progress.create_progress_bar("Indexing", len(self.corpus)) as bar:
            for blocks in itertools.batched(self.corpus, batch_size):
                yield {
                    site: np.concatenate([row[: len(block)] for row, block in zip(ids.numpy(), blocks, strict=True)])
                    for site, ids in self.model.codes(blocks).items()
                }
                bar.update(len(blocks))

    def _write_arrays(self, directory: Path, chunks: Iterable[Mapping[str, IntArray]]) -> None:
        """Write with file operations, since a write to a memory map raises SIGBUS if the disk is full."""
        directory.mkdir()
        token_count, codebooks = len(self.corpus.ids), self.model.codebooks
        paths = {site: directory / f"{number}.ids.npy" for number, site in enumerate(codebooks)}
        layouts, counts, offset = {}, {}, 0
        for site, codebook in codebooks.items():
            dtype = np.int16 if codebook.n_codes <= 2**15 else np.int32
            shape = codebook.groups, token_count, codebook.k
            layouts[site] = np.lib.format.open_memmap(paths[site], "w+", dtype, shape)
            counts[site] = np.zeros((codebook.groups, codebook.n_codes), np.int64)
        cache.check_writable(directory, sum(layout.nbytes for layout in layouts.values()))
        for chunk in chunks:
            for site, chunk_ids in chunk.items():
                layout = layouts[site]
                if chunk_ids.shape[1:] != layout.shape[::2]:
                    raise ValueError(f"chunks has [groups, k] = {chunk_ids.shape[1:]}, expected {layout.shape[::2]}.")
                with paths[site].open("r+b") as file:
                    for head, head_ids in enumerate(chunk_ids.swapaxes(0, 1)):  # each is [tokens, k]
                        file.seek(layout.offset + head * layout.strides[0] + offset * layout.strides[1])
                        file.write(head_ids.astype(layout.dtype).tobytes())
                        counts[site][head] += _count_codes(head_ids, counts[site].shape[1])
            offset += len(chunk_ids)
        if offset != token_count:
            raise ValueError(f"chunks has ids for {offset} tokens, and the corpus has {token_count}.")
        for number, site in enumerate(counts):
            store.save_array(directory / f"{number}.counts.npy", counts[site])

    def _read_arrays(self, directory: Path) -> tuple[dict[str, IntArray], dict[str, IntArray]]:
        sites = list(enumerate(self.model.codebooks))
        return (
            {site: np.load(directory / f"{number}.ids.npy", mmap_mode="r") for number, site in sites},
            {site: np.load(directory / f"{number}.counts.npy") for number, site in sites},
        )


def check_tokenizer(lm: hooks.LanguageModel, corpus: object) -> None:
    """Raise `ValueError` if `corpus` is a `Corpus` whose token ids stand for other text in the tokenizer of `lm`."""
    if not isinstance(corpus, Corpus):
        return
    block_offsets = compute_block_offsets(corpus)

    @functools.cache
    def encode_block(block: int) -> set[int]:
        """Return the ids of a block's text, alone and between its neighbours, since a block may split a word."""
        bounds = [(block, block + 1), (max(block - 1, 0), min(block + 2, len(corpus)))]
        texts = [corpus.text[block_offsets[start] : block_offsets[stop]] for start, stop in bounds]
        return set().union(*lm.encode(texts))

    token_indices = np.delete(np.arange(len(corpus.ids)), corpus.starts[:-1])
    first_indices = token_indices[np.unique(corpus.ids[token_indices], return_index=True)[1]]  # one for each id
    for index, block in zip(first_indices.tolist(), corpus.get_block_indices(first_indices).tolist(), strict=True):
        token_id, text = int(corpus.ids[index]), corpus.get_token_text(index)
        decoded = hooks.tokens.decode_ids(lm.tokenizer, [token_id])
        # Decoding does not invert a normaliser, an unknown token or part of a character, so those are encoded again.
        if text and decoded.strip() != text.strip() and token_id not in encode_block(block):
            raise ValueError(
                f"corpus is from another tokenizer: its id {token_id} is {text!r}, and the model's is {decoded!r}. "
                "Build it with Corpus.from_texts or load_corpus for this model."
            )


def _count_codes(ids: IntArray, n_codes: int) -> IntArray:
    """Return the number of occurrences [n_codes] of each code in `ids`, ignoring −1."""
    return np.bincount(ids.ravel().astype(np.intp) + 1, minlength=n_codes + 1)[1:]
