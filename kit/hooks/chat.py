"""Chat templates: binding their options, and rendering a chat."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.utils.chat_template_utils import _get_template_variables

_SENTINEL = "#"


def bind_chat_options(tokenizer: Tokenizer, chat_options: Mapping[str, object]) -> Tokenizer:
    """Return a copy of `tokenizer` whose chat template has `chat_options` as its defaults.

    The options become part of the template's source, so every copy, cache key and saved checkpoint has them too.
    """
    if not tokenizer.chat_template:
        raise ValueError(f"chat_options={chat_options} was given, but the tokenizer has no chat template.")
    template = tokenizer.get_chat_template(tools=chat_options.get("tools"))
    reserved_names = {"messages", "add_generation_prompt", *tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
    valid_names = _get_template_variables(template) - reserved_names
    if unknown_names := sorted(chat_options.keys() - valid_names):
        choices = ", ".join(sorted(valid_names)) or "none"
        raise ValueError(f"chat_options has {unknown_names}, which the chat template never reads; it takes {choices}.")
    try:
        values = json.loads(json.dumps(dict(chat_options), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"chat_options={chat_options} must have JSON values: {error}.") from None
    # transformers trims the newline after a tag, and passes None for `tools` and `documents` if it is given none.
    header = "".join(
        f"{{% set {name} = {name} if {name} is defined and {name} is not none else {value!r} %}}\n"
        for name, value in sorted(values.items())
    )
    bound = copy.deepcopy(tokenizer)
    bound.chat_template = header + template
    return bound


def render_chat(tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]]) -> str:
    """Return the text of a chat, ending where the assistant continues. A final assistant message is a prefill."""
    *history, last = messages
    if last["role"] != "assistant":
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
    # A template that trims a message would remove the whitespace before the continuation, unless something follows it.
    content = last["content"]
    if isinstance(content, str):
        content += _SENTINEL
    else:
        content = [*content[:-1], {**content[-1], "text": content[-1]["text"] + _SENTINEL}]
    chat = [*history, {**last, "content": content}]
    return str(tokenizer.apply_chat_template(chat, tokenize=False, continue_final_message=True)).removesuffix(_SENTINEL)
