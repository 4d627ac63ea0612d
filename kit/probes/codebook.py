"""The codebook bottleneck of Tamkin, Taufeeque and Goodman (2023), on plain tensors.

Shapes: T tokens, G groups, C codes per group, k active codes, d dimensions per group.
"""

import math
import re
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MAX_CPU_SCORES = 2**21  # per tile, so that the scores are ranked while they are still in the CPU's cache


class Codebook(nn.Module):
    """A bottleneck replaces each group of a vector's dimensions with the mean of its k nearest codes.

    Each group is layer-normalised to u, and has codes of its own. Their mean is y. In training mode, a forward pass
    sets `auxiliary_loss` and `last_inputs` (u), and adds to `usage`, the count [G, C] of each code's selections.

    Args:
        width: The size of an input vector, G × d.
        n_codes: The number of codes in each group.
        k: The number of codes that are active in each group.
        groups: The number of groups. One group is the paper's vanilla type.
        similarity: "cosine", "euclidean" or "dot".
        loss: The auxiliary loss, in terms of M, the mean of ‖y − u‖² over tokens. "base" has none. "aeloss", the
            published choice, trains the codes on M. "fullaeloss-β" also trains u on β·M. "vqvae-β" does the same,
            and stops the model's own loss from reaching the codes. β is 0.25 if it is omitted.

    Example:
        >>> codebook = kit.probes.Codebook(width=12, n_codes=50, k=3, groups=2)
        >>> ids = codebook.encode(torch.randn(5, 12))
        >>> ids.shape, codebook.decode(ids).shape
        (torch.Size([5, 2, 3]), torch.Size([5, 2, 6]))
    """

    def __init__(
        self, width: int, n_codes: int, k: int = 8, *, groups: int = 1, similarity: str = "cosine", loss: str = "aeloss"
    ) -> None:
        super().__init__()
        if groups < 1 or width % groups:
            raise ValueError(f"groups must be a positive divisor of width, got groups={groups}, width={width}.")
        if not 1 <= k <= n_codes:
            raise ValueError(f"k must be in [1, n_codes], got k={k}, n_codes={n_codes}.")
        if similarity not in ("cosine", "euclidean", "dot"):
            raise ValueError(f"similarity must be cosine, euclidean or dot, got {similarity!r}.")
        if not re.fullmatch(r"base|aeloss|(fullaeloss|vqvae)(-\d*\.?\d+)?", loss):
            raise ValueError(f"loss must be base, aeloss, fullaeloss-β or vqvae-β, such as vqvae-0.25, got {loss!r}.")
        self.groups, self.n_codes, self.k, self.similarity, self.loss = groups, n_codes, k, similarity, loss
        self.codes = nn.Parameter(torch.randn(groups, n_codes, width // groups))
        self.gain = nn.Parameter(torch.ones(groups, width // groups))
        self.bias = nn.Parameter(torch.zeros(groups, width // groups))
        self.usage: Tensor = nn.Buffer(torch.zeros(groups, n_codes, dtype=torch.long))
        self.auxiliary_loss, self.last_inputs = torch.zeros(()), torch.zeros(0)
        self._cached_keys: tuple[object, Tensor] | None = None  # the version of the codes, and their keys
        self.eval()

    @property
    def config(self) -> dict[str, Any]:
        """The constructor's arguments, by name."""
        return {
            "width": self.gain.numel(),
            "n_codes": self.n_codes,
            "k": self.k,
            "groups": self.groups,
            "similarity": self.similarity,
            "loss": self.loss,
        }

    def normalize(self, x: Tensor) -> Tensor:
        """Split vectors into groups, and layer-normalise each group.

        Args:
            x: Activations [T, ...], with `width` values per token.

        Returns:
            u [T, G, d].
        """
        grouped = x.reshape(len(x), *self.gain.shape).to(self.gain.dtype)
        return F.layer_norm(grouped, grouped.shape[-1:], eps=1e-5) * self.gain + self.bias

    @torch.no_grad()
    def find_nearest_codes(self, u: Tensor, k: int) -> Tensor:
        """Rank the codes by their similarity to normalised vectors.

        Args:
            u: The result of `normalize`, [T, G, d].
            k: The number of codes to return for each token and group.

        Returns:
            Code ids [T, G, k], most similar first.
        """
        keys = self._get_ranking_keys()
        if self.similarity == "euclidean":  # −‖u − c‖² ranks as u·c − ‖c‖²/2
            u = F.pad(u, (0, 1), value=1.0)
        max_scores, max_tokens = (_MAX_CPU_SCORES, 256) if u.is_cpu else (64 * _MAX_CPU_SCORES, len(u))
        tile_tokens = max(1, min(len(u), max_tokens, max(max_scores // self.n_codes // 64, 2) * 64))
        tile_groups = max(1, max_scores // (tile_tokens * self.n_codes))
        ids = u.new_empty(len(u), self.groups, k, dtype=torch.long)
        buffer = u.new_empty(tile_groups * self.n_codes * tile_tokens)
        for groups in (slice(start, start + tile_groups) for start in range(0, self.groups, tile_groups)):
            for tokens in (slice(start, start + tile_tokens) for start in range(0, len(u), tile_tokens)):
                tile = u[tokens, groups].permute(1, 2, 0)  # [G, d, T]
                # In the layout [G, C, T], both the product and the maxima run at full speed.
                scores = buffer[: tile[:, 0].numel() * self.n_codes].view(len(tile), self.n_codes, -1)
                ids[tokens, groups] = find_top_k(torch.bmm(keys[groups], tile, out=scores), k).transpose(0, 1)
        return ids

    def encode(self, x: Tensor) -> Tensor:
        """Find the active codes of each token.

        Args:
            x: Activations [T, ...].

        Returns:
            Code ids [T, G, k], most similar first.
        """
        return self.find_nearest_codes(self.normalize(x), self.k)

    def decode(self, ids: Tensor) -> Tensor:
        """Average the codes in each group's slots.

        Args:
            ids: Code ids [T, G, slots]. The id −1 is a zero vector, which still counts towards the mean.

        Returns:
            y [T, G, d].
        """
        weights = (ids >= 0).flatten(0, 1).to(self.codes.dtype) / ids.shape[-1]  # [T × G, slots]
        means = F.embedding_bag(
            self._flatten_ids(ids.clamp(min=0)), self.codes.flatten(0, 1), mode="sum", per_sample_weights=weights
        )
        return means.unflatten(0, ids.shape[:2])

    def forward(self, x: Tensor) -> Tensor:
        """Quantise activations. The gradient passes straight through to u, and each active code gets 1/k of it.

        Args:
            x: Activations [T, ...].

        Returns:
            y, in the shape of `x`.
        """
        u = self.normalize(x)
        ids = self.find_nearest_codes(u, self.k)
        y = self.decode(ids)
        if self.training:
            self.auxiliary_loss, self.last_inputs = self._compute_auxiliary_loss(u, y), u.detach()
            self.usage += self.count_codes(ids)
            y = y.detach() if self.loss.startswith("vqvae") else y
        return (y + (u - u.detach())).reshape(x.shape)

    def count_codes(self, ids: Tensor) -> Tensor:
        """Count the occurrences of each code.

        Args:
            ids: Code ids [T, G, k].

        Returns:
            Counts [G, C].
        """
        return self._flatten_ids(ids).flatten().bincount(minlength=self.usage.numel()).view_as(self.usage)

    @torch.no_grad()
    def reinitialize_dead_codes(self, samples: Tensor, generator: torch.Generator | None = None) -> int:
        """Move each code whose `usage` is zero onto a random sample, and reset `usage`.

        Args:
            samples: Vectors [T, G, d], such as `last_inputs`.
            generator: A CPU generator, by default torch's global one.

        Returns:
            The number of codes that moved.
        """
        groups, dead_ids = (self.usage == 0).nonzero().T
        vectors = samples[torch.randint(len(samples), groups.shape, generator=generator), groups]  # [dead, d]
        noise = torch.randn(vectors.shape, generator=generator).to(vectors)
        self.codes[groups, dead_ids] = vectors + 1e-4 * vectors.norm(dim=-1, keepdim=True) * noise
        self.usage.zero_()
        return len(dead_ids)

    @torch.no_grad()
    def fit(self, x: Tensor, *, epochs: int = 1, seed: int = 0) -> Self:
        """Fit the codes to reconstruct activations, so that a frozen model keeps working.

        Codes start as sampled activations. Each mini-batch then moves a code by the mean error of the tokens that
        selected it, as k-means does for k = 1. Dead codes are reinitialised between epochs.

        Args:
            x: Activations [T, ...], with T ≥ `n_codes`.
            epochs: The number of passes over `x`.
            seed: Seeds the sampling and the order of the mini-batches.

        Returns:
            This codebook.
        """
        if len(x) < self.n_codes:
            raise ValueError(f"Fitting needs at least n_codes={self.n_codes} tokens, and x has {len(x)}.")
        generator = torch.Generator().manual_seed(seed)
        x = x.reshape(len(x), *self.gain.shape).to(self.codes.device)  # [T, G, d]
        samples = x[torch.randperm(len(x), generator=generator)[: max(self.n_codes, 8192)]].to(self.codes)
        self.codes.copy_(samples[: self.n_codes].transpose(0, 1))
        # Give u the scale and mean of x, so that the auxiliary loss agrees with this fit.
        self.gain.copy_(samples.std(-1).mean(0)[:, None])
        self.bias.add_((samples - self.normalize(samples)).mean(0))
        for epoch in range(epochs):
            if epoch > 0:
                self.reinitialize_dead_codes(samples, generator)
            for indices in torch.randperm(len(x), generator=generator).split(2048):
                self._update_codes(x[indices].to(self.codes))
        self.usage.zero_()
        return self

    def _update_codes(self, batch: Tensor) -> None:
        """Take one step of mini-batch k-means on `batch` [T, G, d]."""
        ids = self.encode(batch)
        counts = self.count_codes(ids)
        errors = (batch - self.decode(ids)).flatten(0, 1)  # [T × G, d]
        error_sums = torch.zeros_like(self.codes).flatten(0, 1)  # [G × C, d]
        for slot_ids in self._flatten_ids(ids).T:
            if error_sums.is_cpu:
                error_sums.index_add_(0, slot_ids, errors)
            else:  # on a GPU, index_add_ sums in a nondeterministic order
                error_sums.index_put_((slot_ids,), errors, accumulate=True)
        # The mean of k codes moves 1/k as far as one of them, so earlier batches count 1/k as much.
        effective_counts = (counts + self.usage / self.k).clamp(min=1)
        self.codes.add_(error_sums.view_as(self.codes) / effective_counts[..., None])
        self.usage += counts

    def _compute_auxiliary_loss(self, u: Tensor, y: Tensor) -> Tensor:
        name, _, beta = self.loss.partition("-")
        code_weight, commitment_weight = {"base": (0, 0), "aeloss": (1, 0)}.get(name, (1, float(beta or 0.25)))
        return (code_weight * (y - u.detach()).square() + commitment_weight * (u - y.detach()).square()).sum() / len(u)

    def _flatten_ids(self, ids: Tensor) -> Tensor:
        """Convert ids [T, G, k] to indices [T × G, k] into the G × C codes of all groups."""
        return (ids + self.n_codes * torch.arange(self.groups, device=ids.device)[:, None]).flatten(0, 1)

    def _get_ranking_keys(self) -> Tensor:
        """Return keys [G, C, d] whose product with u ranks the codes. They are cached until the codes change."""
        # A fused optimiser changes the codes without incrementing their version, so training bypasses the cache.
        version = None if self.training else (self.codes._version, self.codes.data_ptr(), self.similarity)
        if self.training or self._cached_keys is None or self._cached_keys[0] != version:
            keys = self.codes.detach()
            if self.similarity == "cosine":
                keys = F.normalize(keys, dim=-1)
            elif self.similarity == "euclidean":
                keys = torch.cat([keys, -keys.square().sum(-1, keepdim=True) / 2], dim=-1)
            self._cached_keys = version, keys
        return self._cached_keys[1]


def find_top_k(scores: Tensor, k: int) -> Tensor:
    """Return the ids [G, T, k] of the highest `scores` [G, C, T], as `topk` does, but several times faster on a CPU.

    The codes are split into chunks. The top k lie in the k chunks with the highest maxima, or in the remainder, and a
    maximum is far cheaper than a ranking, so only the maxima and those candidates are ranked.
    """
    chunk_size = math.isqrt(scores.shape[1] // k)
    if chunk_size < 4 or not scores.is_cpu:
        return scores.mT.topk(k).indices
    maxima = scores.unfold(1, chunk_size, chunk_size).mT.amax(2)  # [G, chunks, T]
    top_chunks = maxima.mT.topk(k, sorted=False).indices  # [G, T, k]
    chunk_ids = (chunk_size * top_chunks[..., None] + torch.arange(chunk_size)).flatten(2)
    remainder_ids = torch.arange(maxima.shape[1] * chunk_size, scores.shape[1]).expand(*chunk_ids.shape[:2], -1)
    candidates = torch.cat([chunk_ids, remainder_ids], dim=2)
    return candidates.gather(2, scores.mT.gather(2, candidates).topk(k).indices)
