"""Backends run a model on chats, locally or through an endpoint, and journal each result as it arrives."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from kit import cache, hashing, hooks
from kit.endpoint import Chat
from kit.remote import RemoteModel, Reply

_SMALL_MODEL_PARAMETERS = 10**9
_SCORING_CHUNK_SIZE = 512  # prompts scored between two writes to the journal


class Backend(Protocol):
    """The interface that `MultipleChoiceModel` generates through."""

    def generate_replies(self, chats: list[Chat], max_new_tokens: int, seed: int | None) -> list[Reply]:
        """Return greedy replies if `seed` is None, and otherwise samples at temperature 1."""


class RemoteBackend:
    """A model behind an endpoint, whose client has its own journal."""

    def __init__(self, name: str, base_url: str, **options: Any) -> None:
        self.client = RemoteModel(name, base_url, **options)

    def generate_replies(self, chats: list[Chat], max_new_tokens: int, seed: int | None) -> list[Reply]:
        """Implement `Backend`. The journal holds one sample for each chat and seed."""
        temperature = 0.0 if seed is None else 1.0
        return self.client.generate(
            chats, max_new_tokens, temperature=temperature, seed=[seed or 0] * len(chats), details=True
        )


class LocalBackend:
    """A model in this process, which can also score continuations."""

    def __init__(self, lm: hooks.LanguageModel) -> None:
        self.lm = lm
        self.is_small_model: bool = lm.model.num_parameters() < _SMALL_MODEL_PARAMETERS
        self._journal: cache.Journal[Any] = cache.Journal(None)

    def generate_replies(self, chats: list[Chat], max_new_tokens: int, seed: int | None) -> list[Reply]:
        """Implement `Backend`. Each sample is seeded by its request, so it does not depend on the other chats."""
        request_hashes = [hashing.compute_hash([chat, max_new_tokens, seed]) for chat in chats]
        keys = self._compute_keys(chats, request_hashes)

        def generate_missing(indices: list[int], save: cache.SaveCallback[list[str]]) -> None:
            with _quote_prompt_in_errors(prompts := [chats[index] for index in indices]):
                self.lm.generate(
                    prompts,
                    max_new_tokens,
                    temperature=0.0 if seed is None else 1.0,
                    seed=[int(request_hashes[index], 16) for index in indices],
                    each=lambda row, generation: save(indices[row], [generation.text, generation.finish_reason]),
                )

        return [Reply(*entry) for entry in self._open_journal().load_or_compute(keys, generate_missing)]

    def score_continuations(self, chats: list[Chat], continuations: list[list[str]]) -> list[list[float]]:
        """Return the log-probability of each of a chat's `continuations`, for chats that end in a prefill."""
        keys = self._compute_keys(chats, continuations)

        def score_missing(indices: list[int], save: cache.SaveCallback[list[float]]) -> None:
            # Sorting puts prompts with a common prefix in the same chunk, where the prefix is computed once.
            indices.sort(key=lambda index: [message["content"] for message in chats[index]])
            for chunk in itertools.batched(indices, _SCORING_CHUNK_SIZE):
                with _quote_prompt_in_errors(prompts := [chats[index] for index in chunk]):
                    scores = self.lm.score(prompts, [continuations[index] for index in chunk])
                if scores.isnan().any():
                    raise ValueError("The model's scores are not finite; load it with dtype='float32'.")
                for index, padded_scores in zip(chunk, scores.tolist(), strict=True):
                    save(index, padded_scores[: len(continuations[index])])

        return self._open_journal().load_or_compute(keys, score_missing)

    def _compute_keys(self, chats: list[Chat], requests: Sequence[object]) -> list[str]:
        """Hash each request with its rendered prompt, which may depend on the date or on the template's options."""
        with _quote_prompt_in_errors(chats):
            token_ids = self.lm.encode(chats) if chats else []
        return list(map(hashing.compute_hash, zip(chats, token_ids, requests, strict=True)))

    def _open_journal(self) -> cache.Journal[Any]:
        """Return the journal of the model as it is now. Without a fingerprint, no answer outlives the call."""
        fingerprint = self.lm.fingerprint()
        path = cache.get_cache_path("answers", fingerprint).with_suffix(".jsonl") if fingerprint else None
        if path is None or path != self._journal.path:
            self._journal = cache.Journal(path)
        return self._journal


@contextmanager
def _quote_prompt_in_errors(chats: Sequence[Chat]) -> Iterator[None]:
    """Replace the index in a `RowError` with that chat's last user message, since the caller never sees `chats`."""
    try:
        yield
    except hooks.RowError as error:
        user_messages = [message["content"] for message in chats[error.row] if message["role"] == "user"]
        raise ValueError(f"The prompt {user_messages[-1][:80]!r} failed: {error.reason}") from None
