"""TokFSM: a language with known features, in which a text walks a random graph and writes each state as two digits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, PreTrainedTokenizerFast

from kit import hooks
from kit.studies.codebook.codes import parse_site_name
from kit.studies.codebook.corpus import IntArray
from kit.studies.codebook.index import CodeIndex
from kit.studies.codebook.model import CodebookModel

__all__ = ["Machine", "new_model", "patched_divergence", "purity", "states_by_token", "texts"]

_START_ID = 10  # the digits are tokens 0 to 9


class Machine:
    """A machine is a random graph in which every state has the same number of equally likely successors.

    `successors` is [n_states, n_edges], and `legal[a, b]` is whether state b may follow state a.

    Args:
        n_states: The number of states, at most 100.
        n_edges: The number of distinct successors of each state.
        seed: Seeds the graph.

    Example:
        >>> from kit.studies.codebook import tokfsm
        >>> machine = tokfsm.Machine(n_states=50, n_edges=5)
        >>> walks = machine.walks(3, length=4)
        >>> walks.shape, bool(machine.legal[walks[:, :-1], walks[:, 1:]].all())
        ((3, 4), True)
    """

    def __init__(self, n_states: int = 100, n_edges: int = 10, seed: int = 0) -> None:
        if not 1 <= n_edges <= n_states <= 100:
            raise ValueError(f"1 ≤ n_edges ≤ n_states ≤ 100 is required, got n_edges={n_edges}, n_states={n_states}.")
        self.n_states = n_states
        self.successors = np.random.default_rng(seed).random((n_states, n_states)).argsort(1)[:, :n_edges]
        self.legal = np.zeros((100, 100), dtype=bool)
        self.legal[np.arange(n_states)[:, None], self.successors] = True

    def walks(self, n: int, length: int, seed: int | Sequence[int] = 0) -> IntArray:
        """Sample random walks from uniformly random initial states.

        Args:
            n: The number of walks.
            length: The number of states in each.
            seed: Seeds the walks.

        Returns:
            States [n, length].
        """
        rng = np.random.default_rng(seed)
        states = [rng.integers(self.n_states, size=n)]
        for edges in rng.integers(self.successors.shape[1], size=(length - 1, n)):
            states.append(self.successors[states[-1], edges])
        return np.stack(states, axis=1)

    def legal_transitions(
        self, lm: hooks.LanguageModel, n: int, length: int, seed: int = 0
    ) -> np.typing.NDArray[np.float64]:
        """Measure how well a model's samples follow the graph.

        Args:
            lm: A model from `new_model`, trained or not.
            n: The number of texts to sample.
            length: The number of states in each. If a text ends early, its remaining transitions count as illegal.
            seed: Seeds the sampling.

        Returns:
            The fraction of each text's transitions that are legal, [n].
        """
        samples = lm.generate([""] * n, 2 * length, temperature=1, seed=seed, details=True)
        padded = [sample.token_ids + [_START_ID] * (2 * length - len(sample.token_ids)) for sample in samples]
        tens, units = np.reshape(padded, (n, length, 2)).transpose(2, 0, 1)  # each is [n, length]
        is_state = (tens < _START_ID) & (units < _START_ID)
        states = np.where(is_state, 10 * tens + units, 0)
        return (self.legal[states[:, :-1], states[:, 1:]] & is_state[:, :-1] & is_state[:, 1:]).mean(1)


def texts(walks: IntArray) -> list[str]:
    """Write walks as texts.

    Args:
        walks: States [n, length].

    Returns:
        One string per walk, with two digits for each state.
    """
    return ["".join(f"{state:02}" for state in walk) for walk in walks]


def states_by_token(walks: IntArray) -> IntArray:
    """Label each token of the corpus that is made from some walks.

    Args:
        walks: States [n, length].

    Returns:
        The state that each token completes, or −1, as [n × (1 + 2 × length)].
    """
    labels = np.full((len(walks), 1 + 2 * walks.shape[1]), -1)
    labels[:, 2::2] = walks
    return labels.ravel()


def create_config(n_layers: int = 4, width: int = 128, n_heads: int = 4, **overrides: float) -> GPTNeoXConfig:
    """Return the config of the paper's GPT-NeoX, by default at the paper's size."""
    return GPTNeoXConfig(
        vocab_size=_START_ID + 1,
        max_position_embeddings=128,
        bos_token_id=_START_ID,
        eos_token_id=_START_ID,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=n_layers,
        num_attention_heads=n_heads,
        **overrides,
    )


def new_model(
    n_layers: int = 4, width: int = 128, n_heads: int = 4, seed: int = 0, **options: Any
) -> hooks.LanguageModel:
    """Create a GPT-NeoX with random weights, whose tokens are single digits.

    Args:
        n_layers: The number of blocks.
        width: The size of the residual stream.
        n_heads: The number of attention heads in each block.
        seed: Seeds the weights.
        **options: Passed to `kit.load`, such as `device`.

    Returns:
        The untrained model.
    """
    backend = Tokenizer(models.WordLevel({str(digit): digit for digit in range(10)} | {"<|endoftext|>": _START_ID}))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|endoftext|>", eos_token="<|endoftext|>")
    # Rotary embeddings on every dimension, and larger initial weights, make a short run learn sooner.
    config = create_config(n_layers, width, n_heads, initializer_range=0.05, rotary_pct=1.0)
    options["device"] = options.get("device") or hooks.loading.get_default_device()
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return hooks.loading.load_language_model(GPTNeoXForCausalLM(config), tokenizer=tokenizer, **options)


def purity(index: CodeIndex, labels: IntArray) -> pd.DataFrame:
    """Measure how many codes fire on a single label.

    Args:
        index: An index of the labelled corpus.
        labels: A label for each token, or −1 to ignore the token, as from `states_by_token`.

    Returns:
        One row per `layer` and `place`. `codes` is the number of codes that fire on a labelled token, and `purity` is
        the fraction of them that fire on only one label.
    """
    rows, is_labeled, label_count = [], labels >= 0, labels.max() + 1
    for site, ids in index.ids.items():
        head_offsets = index.model.codebooks[site].n_codes * np.arange(len(ids))[:, None, None]
        flat_ids = ids[:, is_labeled] + head_offsets  # [groups, tokens, k], distinct across heads
        code_label_pairs = np.unique(flat_ids * label_count + labels[is_labeled][:, None])
        _, labels_per_code = np.unique(code_label_pairs // label_count, return_counts=True)
        rows.append((*parse_site_name(site), (labels_per_code == 1).mean(), len(labels_per_code)))
    return pd.DataFrame(rows, columns=["layer", "place", "purity", "codes"])


def patched_divergence(
    model: CodebookModel,
    a: Sequence[list[int]],
    b: Sequence[list[int]],
    sites: Sequence[str],
    source: Sequence[list[int]] | None = None,
) -> np.typing.NDArray[np.float64]:
    """Measure how far one text's prediction remains from another's after patching the codes of its last token.

    Args:
        model: A codebook model whose base is from `new_model`.
        a: The token ids of the texts to patch.
        b: The token ids of the texts to compare with, one for each of `a`.
        sites: The sites to patch.
        source: The texts whose last tokens supply the codes. The default is `b`.

    Returns:
        The Jensen–Shannon divergence between the next-token distributions of each pair, in nats, [n].
    """
    from scipy.spatial.distance import jensenshannon

    # A codebook's output is the mean of its active codes, so copying that output patches all of its slots.
    source_outputs = model.read(source or b, sites) if sites else {}
    edits = [hooks.Replace(site, output, at=-1) for site, output in source_outputs.items()]
    options = [[[token_id] for token_id in range(_START_ID + 1)]] * len(a)
    patched = model.score(a, options, edits=edits).double().exp().numpy()  # [n, vocabulary]
    target = model.score(b, options).double().exp().numpy()
    # SciPy returns the square root, which is NaN where rounding makes a divergence of zero negative.
    with np.errstate(invalid="ignore"):
        divergences = jensenshannon(patched, target, axis=1) ** 2
    return np.where(np.isnan(divergences) & np.isclose(patched, target).all(1), 0, divergences)
