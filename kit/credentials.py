"""Recognise API keys and passwords, so that none is written to a run directory or an error message."""

import os
import re
from collections.abc import Mapping

_MIN_KEY_LENGTH = 8
_MIN_LETTERS_ONLY_LENGTH = 20  # a shorter value without digits is a placeholder, which could match ordinary text
_KEY_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD)$", re.IGNORECASE)
_VARIABLE_NAME = re.compile(r"[A-Z]{1,15}\d{0,2}(_[A-Z\d]{1,15})*")
_CREDENTIAL_NAME = re.compile(
    r"(api|access|auth|secret|subscription|hf|hub)[-_]?(key|token)$|(password|passwd|authorization|client_secret)$",
    re.IGNORECASE,
)
_SIGNED_URL = re.compile(r"\w+://\S*[?&#][\w-]*(key|token|secret|password|sig|signature|auth)=\S+", re.IGNORECASE)
# Each pattern starts with a literal, since that makes searching megabytes of notebook output fast.
_KEY_PATTERNS = [
    *(re.compile(rf"{prefix}(?<!\w{prefix})[\w-]{{0,40}}[A-Za-z\d]{{16}}[\w-]*") for prefix in ("sk-", "gsk_", "xai-")),
    re.compile(r"hf_(?<!\whf_)[A-Za-z\d]{30,}"),
    re.compile(r"Bearer [\w.~+/=-]{16,}"),
]
_URL_PASSWORD = re.compile(r"://[^\s/:@\"'<>]*:[^\s/\"'<>]+@")
# In a file: a private key, an assignment to a name such as `api_key`, or one long word of letters and digits alone.
_FILE_CREDENTIAL = re.compile(
    r"(?:-----begin [a-z ]*private key|(?:key|token|secret|password|passwd|authorization)[\"'\] ]{0,3}"
    r"(?:: ?str ?)?[=:][\"' ]{0,3}(?=[\w.~+/=-]{0,200}\d)(?=[\d.-]{0,200}[a-z])[\w~+/=-]{12})"
)
_BARE_KEY = re.compile(r"(?=.*\d)(?=.*[a-z])[\w.~+/=-]{16,500}", re.ASCII)


def redact_text(text: str) -> str:
    """Return `text` without the environment's keys, keys of well-known formats, and passwords in URLs."""
    return str(redact_strings(text))


def redact_strings(value: object, key_variable: object = None) -> object:
    """Apply `redact_text` to every string nested in `value`. `key_variable` names one more variable with a key."""
    keys = [
        key
        for name, key in ((name, key.strip()) for name, key in os.environ.items())
        if (name == key_variable or _KEY_VARIABLE.search(name))
        and len(key) >= (_MIN_KEY_LENGTH if re.search(r"\d", key) else _MIN_LETTERS_ONLY_LENGTH)
        and not os.path.exists(key)
    ]

    def redact_value(item: object) -> object:
        if isinstance(item, dict):
            return {redact_value(name): redact_value(entry) for name, entry in item.items()}
        if isinstance(item, list | tuple):
            return type(item)(map(redact_value, item))
        if not isinstance(item, str):
            return item
        for key in keys:
            item = item.replace(key, "[key]")
        for pattern in _KEY_PATTERNS:
            item = pattern.sub("[key]", item)
        return _URL_PASSWORD.sub("://[password]@", item)

    return redact_value(value)


def contains_key(content: bytes, key_variable: object) -> bool:
    """Return whether a file's `content` appears to hold a key or a password, in UTF-8 or UTF-16."""
    text = content.replace(b"\0", b"").decode(errors="ignore").lstrip("\ufeff").strip()
    is_labelled_or_bare = _FILE_CREDENTIAL.search(text.lower()) or (
        len(text) <= 500 and _BARE_KEY.fullmatch(text.lower())
    )
    return bool(is_labelled_or_bare) or redact_strings(text, key_variable) != text


def check_parameters(parameters: Mapping[str, object]) -> None:
    """Raise `ValueError` if a parameter holds a key or a password. The message does not quote the value."""
    for name, value in parameters.items():
        redacted = redact_strings(value, parameters.get("key_variable"))
        if _contains_credential(name, value) or repr(redacted) != repr(value):
            raise ValueError(
                f"Parameter {name!r} appears to contain a key or a password, which would be saved with the run. Put "
                "it in an environment variable, and pass only that variable's name, as in key_variable=MY_API_KEY."
            )


def _contains_credential(name: str, value: object) -> bool:
    """Return whether `value`, or a string nested in it, is a credential, judging by the name that it is given under."""
    if isinstance(value, dict):
        return any(_contains_credential(str(key), item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(_contains_credential(name, item) for item in value)
    if not isinstance(value, str) or not value:
        return False
    if name.endswith("key_variable"):
        return value not in os.environ and not _VARIABLE_NAME.fullmatch(value)
    if name.endswith("base_url"):
        return bool(re.search("[@?#]", value))
    return bool(_SIGNED_URL.fullmatch(value) or (_CREDENTIAL_NAME.search(name) and len(value) >= _MIN_KEY_LENGTH))
