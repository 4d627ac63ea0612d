"""Generate text through an OpenAI-compatible endpoint. Each reply is journalled, and is never requested again."""

import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from functools import partial
from typing import Literal, overload

import numpy as np

from kit import cache, hashing, progress, provenance, store
from kit.endpoint import Chat, Endpoint, RejectedRequestError, Reply, RequestError, UnfinishedReplyError

__all__ = ["RemoteModel", "Reply"]

_MAX_CONCURRENCY = 256
_FAILURES_BEFORE_PROBE = 4

type _Prompts = str | Chat | Iterable[str | Chat]
type _Seed = int | Sequence[int] | np.ndarray
type _Stop = str | Sequence[str] | None
type _Request = Callable[[Chat, threading.Event], Reply]  # takes a prompt and the call's cancellation event


class _IncompleteBatchError(Exception):
    """Some prompts got no reply, so the journal cannot return a value for every key."""

    def __init__(self, causes: dict[int, str]) -> None:
        self.causes = causes  # by row


class RemoteModel:
    """A client that generates like a local model, but cannot score options, continue a prefill or apply edits.

    Args:
        name: The model's name on the server.
        base_url: The endpoint, such as http://localhost:8000/v1.
        key_variable: The environment variable that holds the API key. By default https://api.openai.com gets
            `OPENAI_API_KEY`, and any other address gets no key.
        concurrency: The maximum number of requests in flight.
        max_requests: The limit on this object's requests, retries aside. A call that would exceed it sends none.
        timeout: Seconds to wait for each request.
        retries: How many times a rate limit, server error, timeout or unfinished reply is retried.
        options: Further fields of each request, such as `{"reasoning_effort": "low"}`. A value of None removes a field.
        journal: The file that stores the replies. By default it is in the cache, under `base_url` and `name`.
    """

    def __init__(
        self,
        name: str,
        base_url: str,
        *,
        key_variable: str | None = None,
        concurrency: int = 8,
        max_requests: int = 2000,
        timeout: float = 300,
        retries: int = 5,
        options: Mapping[str, object] | None = None,
        journal: store.PathLike | None = None,
    ) -> None:
        self.name, self.base_url, self.options = name, base_url.rstrip("/"), dict(options or {})
        self.concurrency, self.max_requests, self.request_count = concurrency, max_requests, 0
        self._endpoint = Endpoint(name, self.base_url, key_variable, timeout, retries)
        if not 1 <= concurrency <= _MAX_CONCURRENCY:
            raise ValueError(f"concurrency must be in [1, {_MAX_CONCURRENCY}], got concurrency={concurrency}.")
        if reserved_fields := {"model", "messages", "stream", "n"} & self.options.keys():
            raise ValueError(f"options must not set the reserved field {min(reserved_fields)!r}.")

        # Unlike `get_cache_path`, this path omits kit's version, so that paid replies survive an upgrade.
        self.journal: cache.Journal[store.JSONObject] = cache.Journal(
            journal or cache.get_cache_directory() / "journals" / f"{hashing.compute_hash([self.base_url, name])}.jsonl"
        )
        provenance.record_input("models", name, {"base_url": self.base_url})

    def __repr__(self) -> str:
        return f"RemoteModel({self.name} at {self.base_url})"

    @overload
    def generate(
        self, prompts: _Prompts, max_new_tokens: int = ..., *, temperature: float = ..., top_p: float | None = ...,
        seed: _Seed = ..., stop: _Stop = ..., details: Literal[False] = ...,
    ) -> list[str]: ...  # fmt: skip

    @overload
    def generate(
        self, prompts: _Prompts, max_new_tokens: int = ..., *, temperature: float = ..., top_p: float | None = ...,
        seed: _Seed = ..., stop: _Stop = ..., details: Literal[True],
    ) -> list[Reply]: ...  # fmt: skip

    def generate(
        self,
        prompts: _Prompts,
        max_new_tokens: int = 20,
        *,
        temperature: float = 0.0,
        top_p: float | None = None,
        seed: _Seed = 0,
        stop: _Stop = None,
        details: bool = False,
    ) -> list[str] | list[Reply]:
        """Request a reply to each prompt that the journal does not hold yet.

        Args:
            prompts: One prompt or several. Each is a list of chat messages, or a string, which is a user's message.
            max_new_tokens: The length limit of each reply.
            temperature: The sampling temperature. Zero is greedy.
            top_p: The probability mass for nucleus sampling.
            seed: One value, or one per prompt. It only distinguishes samples in the journal, and is not sent, because
                few servers honour it.
            stop: Strings at which the server ends a reply.
            details: Whether to return `Reply` objects in place of their texts.

        Returns:
            One reply per prompt, in order. If the server rejects a prompt, or never finishes its reply, the reply is
            empty and has `finish_reason="error"`. A warning gives the cause, and a later call requests it again.

        Raises:
            OSError: The failure does not depend on the prompt, or `details` is False and no prompt has a reply.
        """
        provenance.record_input("models", self.name, {"base_url": self.base_url})
        all_fields = {
            "max_completion_tokens" if self._endpoint.is_openai else "max_tokens": max_new_tokens,
            "temperature": temperature,
            "top_p": top_p,
            "stop": stop,
            **self.options,
        }
        fields = {name: value for name, value in all_fields.items() if value is not None}
        # These reproduce what `fields` means to a local model, so they are no part of a journal key.
        neutral_fields = {
            name: value
            for name, value in self._endpoint.get_neutral_fields(fields.get("temperature")).items()
            if name not in fields and name not in self.options
        }
        chats = _convert_to_chats(prompts)
        sample_ids = _build_sample_ids(chats, seed, temperature, fields.get("temperature"))
        keys = [
            hashing.compute_hash([self.base_url, self.name, chat, fields, sample_id])
            for chat, sample_id in zip(chats, sample_ids, strict=True)
        ]
        replies, causes = self._load_or_request(
            chats, keys, lambda chat, cancelled: self._endpoint.request_reply(chat, fields, neutral_fields, cancelled)
        )
        if causes:
            summary = (
                f"{self.name} at {self.base_url} left {len(causes)} of {len(chats)} prompts unanswered, "
                f"such as row {min(causes)}: {causes[min(causes)]}."
            )
            if len(causes) == len(chats) and not details:
                raise OSError(summary)
            warnings.warn(f"{summary} Their replies are empty, with finish_reason='error'.", stacklevel=2)
        return replies if details else [reply.text for reply in replies]

    def _load_or_request(
        self, chats: list[Chat], keys: list[str], request: _Request
    ) -> tuple[list[Reply], dict[int, str]]:
        """Return each row's reply, and the cause of failure of each row whose reply is an error."""
        journal, causes_by_key = self.journal, {}
        try:
            journal.load_or_compute(keys, partial(self._send_requests, chats, request, len(set(keys))))
        except _IncompleteBatchError as error:
            causes_by_key = {keys[index]: cause for index, cause in error.causes.items()}
        entries = iter(journal.load_or_compute([key for key in keys if key not in causes_by_key], lambda *_: None))
        return (
            [Reply("", "error") if key in causes_by_key else Reply(**next(entries)) for key in keys],
            {index: causes_by_key[key] for index, key in enumerate(keys) if key in causes_by_key},
        )

    def _send_requests(
        self,
        chats: list[Chat],
        request: _Request,
        key_count: int,
        indices: list[int],
        save: cache.SaveCallback[store.JSONObject],
    ) -> None:
        """Request and save the replies to `chats` at `indices`, which are the missing ones of `key_count`.

        A rejected prompt or an unfinished reply may affect one row or all. So after several in a row, or if no row has
        a reply, a minimal prompt is sent as a probe. No request starts after that fails, or after any other error.
        """
        if self.request_count + len(indices) > self.max_requests:
            raise ValueError(
                f"{len(indices)} requests after {self.request_count} so far would exceed "
                f"max_requests={self.max_requests}, so none was sent. Increase it, or pass fewer prompts."
            )
        if self.journal.path is not None:
            self.journal.path.open("ab").close()  # its directory is writable, but it may be a broken link
        cancelled, lock = threading.Event(), threading.Lock()
        causes: dict[int, str] = {}
        consecutive_failures, failure_limit = 0, _FAILURES_BEFORE_PROBE

        def request_and_save(index: int) -> None:
            nonlocal consecutive_failures, failure_limit
            with lock:  # waits for a probe that is in flight
                if cancelled.is_set():
                    return
                self.request_count += 1
            try:
                save(index, asdict(request(chats[index], cancelled)))
                consecutive_failures = 0
            except (RejectedRequestError, UnfinishedReplyError) as error:
                with lock:
                    causes[index] = str(error)
                    consecutive_failures += 1
                    if (consecutive_failures >= failure_limit or len(causes) == key_count) and not cancelled.is_set():
                        failure_limit *= 2  # a probe is paid for, so their number stays logarithmic
                        request(_build_probe(chats[index]), cancelled)

        def run_task(index: int) -> None:
            try:
                request_and_save(index)
            except BaseException as error:
                cancelled.set()
                if isinstance(error, RequestError):
                    raise OSError(
                        f"{self.name} at {self.base_url} failed on row {index}: {error}. "
                        "The replies so far are saved; once the cause is resolved, run again to resume."
                    ) from None
                raise

        # The executor's exit waits for the requests in flight, so their replies are saved after an interrupt too.
        with (
            progress.create_progress_bar("Requesting", len(indices)) as bar,
            ThreadPoolExecutor(self.concurrency) as executor,
        ):
            try:
                for future in as_completed([executor.submit(run_task, index) for index in indices]):
                    future.result()
                    bar.update()
            finally:
                cancelled.set()
        if causes:
            raise _IncompleteBatchError(causes)


def _build_probe(chat: Chat) -> Chat:
    """Return a minimal prompt with the system prompt and the roles of `chat`, which a server may reject as well."""
    return [message if message.get("role") == "system" else message | {"content": "Hi"} for message in chat]


def _build_sample_ids(chats: list[Chat], seed: _Seed, temperature: float, sent_temperature: object) -> list[object]:
    """Return the part of each journal key that distinguishes samples. It is a stored format.

    If only `options` turns sampling on, by setting or removing the temperature, then seed 0's first sample of a chat
    has the id None, as a greedy reply does.
    """
    seeds = seed if isinstance(seed, Sequence) else np.asarray(seed).tolist() if np.ndim(seed) else None
    if seeds is not None and len(seeds) != len(chats):
        raise ValueError(f"seed must be one integer or one per prompt, got {len(seeds)} for {len(chats)} prompts.")
    sample_ids: list[object] = [[seed, index] for index in range(len(chats))] if seeds is None else list(seeds)
    if temperature:
        return sample_ids
    if sent_temperature == 0:
        return [None] * len(chats)
    if seeds is not None:
        return [row_seed or None for row_seed in seeds]
    first_rows = {hashing.compute_hash(chat): index for index, chat in reversed(list(enumerate(chats)))}
    for index in first_rows.values() if seed == 0 else ():
        sample_ids[index] = None
    return sample_ids


def _convert_to_chats(prompts: _Prompts) -> list[Chat]:
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):  # iteration would yield the keys or column names
        raise TypeError(f"prompts must be a string, a chat or a list of those, got a {type(prompts).__name__}.")
    rows = [prompts] if isinstance(prompts, str) else list(prompts)
    is_one_chat = rows and isinstance(rows[0], Mapping)
    return [_convert_to_chat(prompt, index) for index, prompt in enumerate([rows] if is_one_chat else rows)]


def _convert_to_chat(prompt: object, index: int) -> Chat:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, Iterable) and prompt and all(isinstance(message, Mapping) for message in prompt)):
        raise TypeError(f"prompts[{index}] must be a string or a list of chat messages, got {prompt!r:.80}.")
    chat = [dict(message) for message in prompt]
    if chat[-1].get("role") == "assistant":
        raise ValueError(f"prompts[{index}] ends with an assistant message, which a remote model cannot continue.")
    return chat
