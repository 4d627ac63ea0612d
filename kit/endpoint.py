"""Send one request to an OpenAI-compatible endpoint: its credentials, its retries, and the validation of its reply."""

import json
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

type Chat = list[dict[str, str]]
type FinishReason = Literal["eos", "stop", "length", "refusal", "error"]

# The values of `finish_reason` that end a usable reply. Any other one, such as "abort" or null, is a failure.
_FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "eos"),
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
    **dict.fromkeys(("content_filter", "refusal"), "refusal"),
}
# vLLM takes an omitted field from the checkpoint's generation_config.json, which local decoding ignores.
# `transformers serve` does too, and derives its repetition penalty from `frequency_penalty`.
_NO_PENALTY_FIELDS = {"repetition_penalty": 1.0, "frequency_penalty": 0.0}
_NO_TRUNCATION_FIELDS = {"top_p": 1.0, "top_k": -1, "min_p": 0.0}
_REJECTION_STATUSES = (400, 403, 413, 422)  # a moderation filter may answer one prompt with 403
_CONTEXT_OVERFLOW_PATTERN = re.compile(r"(?i)context[ _](?:length|size|window)|(?:prompt|input) (?:is )?too long")
# A key that ordinary text could contain: a few characters, a number, one word, or a short phrase.
_PLACEHOLDER_KEY_PATTERN = re.compile(r".{,7}|\d{,15}|[A-Za-z][a-z]{,14}|[A-Z]{,15}|[A-Za-z _-]{,12}")
_VARIABLE_NAME_PATTERN = re.compile(r"[A-Z]{1,12}\d?(?:_[A-Z\d]{1,12})*")
_MAX_RETRY_DELAY = 8  # seconds


@dataclass(frozen=True)
class Reply:
    """A reply is one generated response, whose fields an endpoint's journal stores by name.

    Attributes:
        text: The response.
        finish_reason: Why generation ended. "length" means that the response is truncated. "error" means that the
            server rejected the prompt or did not finish; such a reply has no text, and is not journalled.
        thinking: The model's reasoning, if the server returns it separately.
    """

    text: str
    finish_reason: FinishReason
    thinking: str = ""


class RequestError(OSError):
    """A request got no reply, even after its retries. The message does not contain the API key."""


class UnfinishedReplyError(RequestError):
    """The server returned status 200, with an error or an unfinished reply in the body."""


class RejectedRequestError(RequestError):
    """The server found the request invalid, because of either its prompt or its other fields."""


class Endpoint:
    """A client for one model at one address. The arguments are those of `RemoteModel`."""

    def __init__(self, name: str, base_url: str, key_variable: str | None, timeout: float, retries: int) -> None:
        try:
            import openai
        except ImportError:
            raise ImportError("RemoteModel needs the openai package: pip install openai") from None

        url = urlsplit(base_url)  # errors do not quote base_url, which may contain a key
        if url.username or url.password or url.query:
            raise ValueError("base_url must not contain credentials or a query; pass key_variable instead.")
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError("base_url must be an HTTP or HTTPS URL, such as http://localhost:8000/v1.")
        self.name, self.retries = name, retries
        self.is_openai = (url.scheme, url.hostname) == ("https", "api.openai.com")
        self._api_key = _read_api_key(key_variable or "OPENAI_API_KEY") if key_variable or self.is_openai else ""
        self._unsupported_fields: set[str] = set()

        api_key = self._api_key or "none"  # given None, the client would read OPENAI_API_KEY itself
        custom_headers = [line.partition(":")[0].strip() for line in os.getenv("OPENAI_CUSTOM_HEADERS", "").split("\n")]
        # The client would send the headers that it derives from the environment to any address.
        header_overrides = {
            header: openai.Omit()
            for header in ("OpenAI-Organization", "OpenAI-Project", *custom_headers)
            if header and header.lower() != "authorization"
        } | {"Authorization": f"Bearer {api_key}"}
        self._client = openai.OpenAI(
            base_url=base_url,
            api_key=api_key,
            timeout=timeout,
            max_retries=retries,
            default_headers={} if self.is_openai else header_overrides,
        )

    def get_neutral_fields(self, temperature: object) -> dict[str, float]:
        """Return the fields that disable a server's own sampling defaults. A `temperature` of None keeps those."""
        if self.is_openai or temperature is None:
            return {}
        return _NO_PENALTY_FIELDS | (_NO_TRUNCATION_FIELDS if temperature else {})

    def request_reply(
        self, chat: Chat, fields: Mapping[str, object], optional_fields: Mapping[str, float], cancelled: threading.Event
    ) -> Reply:
        """Return a usable reply to `chat`, or raise `RequestError`.

        Args:
            chat: The prompt.
            fields: The other fields of the request.
            optional_fields: Further fields, which are omitted if the server does not accept them.
            cancelled: Once it is set, an unfinished reply is not retried.
        """
        unsupported, retry_count = set(self._unsupported_fields), 0
        while True:
            extra_fields = {name: value for name, value in optional_fields.items() if name not in unsupported}
            try:
                reply = self._send_request(chat, {**extra_fields, **fields})
            except RejectedRequestError as error:
                if not extra_fields or _CONTEXT_OVERFLOW_PATTERN.search(str(error)):
                    raise
                unsupported.update([name for name in extra_fields if name in str(error)] or extra_fields)
            except UnfinishedReplyError:  # the client retries only by HTTP status
                if retry_count >= self.retries or cancelled.wait(min(0.1 * 3**retry_count, _MAX_RETRY_DELAY)):
                    raise
                retry_count += 1
            else:
                self._unsupported_fields |= unsupported  # only a success shows that the prompt was not the cause
                return reply

    def _send_request(self, chat: Chat, fields: Mapping[str, object]) -> Reply:
        import openai

        error_type = RequestError
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self.name, messages=chat, extra_body=fields
            )
            body = json.loads(response.content)
        except openai.AuthenticationError:  # its message may quote part of the key
            reason = "the key was refused" if self._api_key else "it needs a key; name its variable in key_variable"
        except openai.APIStatusError as error:
            if error.code == "content_filter":
                return Reply("", "refusal")
            reason = (
                f"status {error.status_code}, {error.body}"  # `str(error)` omits a body that is not in OpenAI's form
            )
            # Some servers report a prompt that is too long with status 500.
            if error.status_code in _REJECTION_STATUSES or _CONTEXT_OVERFLOW_PATTERN.search(reason):
                error_type = RejectedRequestError
        except openai.APIError as error:
            reason = str(error)
        except ValueError as error:
            reason = f"the request or its reply is not valid JSON ({error})"
        else:
            return self._parse_completion(body)
        # Raised outside the handlers, so that the unredacted exception is not attached as its context.
        raise error_type(self._redact_error(reason))

    def _parse_completion(self, body: object) -> Reply:
        match body:
            case {"error": cause} | {"choices": [{"error": cause}, *_]} if cause:
                reason = self._redact_error(f"the reply is an error: {cause}")
                raise (RejectedRequestError if _CONTEXT_OVERFLOW_PATTERN.search(reason) else UnfinishedReplyError)(
                    reason
                )
            case {"choices": [dict(choice), *_]}:
                message, server_reason = choice.get("message"), choice.get("finish_reason")
            case _:
                raise RequestError("the reply is not a chat completion")
        finish_reason = _FINISH_REASONS.get(str(server_reason).lower())
        if (
            finish_reason is None
            or choice.get("error")
            or not (isinstance(message, dict) or finish_reason == "refusal")
        ):
            details = choice.get("error") or f"finish_reason={server_reason!r}"
            raise UnfinishedReplyError(self._redact_error(f"the reply is incomplete, with {details}"))
        text, refusal, *reasoning = (
            self._redact_content((message or {}).get(field) or "")
            for field in ("content", "refusal", "reasoning_content", "reasoning")
        )
        if refusal or finish_reason == "refusal":
            return Reply(refusal or text, "refusal")
        return Reply(text, finish_reason, max(reasoning, key=len))

    def _redact_content(self, content: str | list[dict[str, str]]) -> str:
        """Return `content` as text without the API key. Some servers send a list of text blocks."""
        text = "".join(block.get("text", "") for block in content) if isinstance(content, list) else str(content)
        if not self._api_key:
            return text
        # A placeholder is redacted only where the server echoes the Authorization header.
        prefix = "Bearer " if _PLACEHOLDER_KEY_PATTERN.fullmatch(self._api_key) else ""
        return text.replace(prefix + self._api_key, prefix + "[key]")

    def _redact_error(self, reason: str) -> str:
        """Return the start of `reason` without the API key, even if that is a placeholder or escaped by `repr`."""
        for key in filter(None, (self._api_key, repr(self._api_key)[1:-1])):
            reason = re.sub(re.escape(key) if len(key) >= 8 else rf"(?<!\w){re.escape(key)}(?!\w)", "[key]", reason)
        return reason[:400].rstrip(".")


def _read_api_key(key_variable: str) -> str:
    if not (api_key := os.environ.get(key_variable, "").strip()):
        # A value that does not look like a variable's name may be the key itself, so it is not quoted.
        label = key_variable if _VARIABLE_NAME_PATTERN.fullmatch(key_variable) else "in key_variable"
        raise ValueError(f"The environment variable {label} is not set. Put the key in it, and pass only its name.")
    if not (api_key.isascii() and api_key.isprintable()):
        raise ValueError(f"The key in {key_variable} contains a character that is not printable ASCII; copy it again.")
    return api_key
