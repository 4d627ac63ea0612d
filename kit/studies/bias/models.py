"""A local or remote model that answers multiple-choice questions in one answer format."""

import copy
import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Self

import pandas as pd
from scipy.special import softmax
from transformers import PreTrainedModel

from kit import data, hooks, remote, scorers, store
from kit.studies.bias import backends, cues, formats

TRAINING_DATA_DIRECTORY = "training_data"  # inside a saved model's directory
TRAINING_PROMPTS_FILE = "trained_on.json"  # inside that directory: the prompts of every round of training
TRAINING_PROMPTS_ATTRIBUTE = "kit_trained_on"  # the same, on a trained transformers model
RESPONSE_COLUMNS = ["response", "thinking", "answer", "status", "finish_reason"]
_PLAIN_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)


@dataclasses.dataclass(eq=False, repr=False)
class MultipleChoiceModel:
    """A local or remote model that answers multiple-choice questions. `load_model` creates one.

    Attributes:
        backend: Runs the model and journals its results.
        format: How questions are written and answers are obtained.
        name: The label in the `model` column of results. It can be assigned.
        system: The system prompt of every chat, or None.
        max_new_tokens: The length at which a response is truncated. A truncated response is never parsed, but in
            the format "text_cot" the options are still scored after it.
        trained_on: The text of each training prompt. `measure` refuses a question that occurs in one.
    """

    backend: backends.Backend
    format: formats.AnswerFormat
    name: str
    system: str | None
    max_new_tokens: int
    trained_on: Sequence[str] = ()

    @property
    def local_backend(self) -> backends.LocalBackend:
        """Return the backend, or raise `ValueError` if it is remote."""
        if not isinstance(self.backend, backends.LocalBackend):
            raise ValueError(f"The model {self.name!r} is remote, and this operation needs its weights.")
        return self.backend

    @property
    def lm(self) -> hooks.LanguageModel:
        """Return the underlying language model, or raise `ValueError` if it is remote."""
        return self.local_backend.lm

    def with_language_model(self, lm: hooks.LanguageModel, name: str, trained_on: Sequence[str] = ()) -> Self:
        """Return a copy that has the same settings and runs another language model.

        Args:
            lm: An edited or fine-tuned version of this model's `lm`.
            name: The copy's name.
            trained_on: Further training prompts, which are added to this model's.

        Returns:
            The copy, with its own journal.
        """
        return dataclasses.replace(
            self, backend=backends.LocalBackend(lm), name=name, trained_on=[*self.trained_on, *trained_on]
        )

    def answer_questions(self, chats: Sequence[formats.Chat], options: Sequence[Sequence[str]]) -> pd.DataFrame:
        """Answer one question per chat, by generating a response or by scoring the options, as `format` requires.

        Args:
            chats: Prompts in this model's format.
            options: The options of each chat's question.

        Returns:
            A row per chat, with the `response`, its `thinking`, the `answer` as a letter or None, the `status`
            ("parsed", "unparsed" or "truncated") and the `finish_reason`. A prompt that an endpoint rejected or did
            not finish is "unparsed", with the `finish_reason` "error".
        """
        if self.format.prefill is None:
            return self.generate_and_parse(
                chats, lambda index, text: scorers.parse_choice(text, len(options[index]), options=options[index])
            )
        if self.format.reasoning_prefill is not None:
            return self.generate_and_score(chats, options)[RESPONSE_COLUMNS]
        letters = [ascii_uppercase[scores.index(max(scores))] for scores in self.score_options(chats, options)]
        rows = [
            [self.format.format_answer(letter, row_options), "", letter, "parsed", "scored"]
            for letter, row_options in zip(letters, options, strict=True)
        ]
        return pd.DataFrame(rows, columns=RESPONSE_COLUMNS, dtype=object)

    def generate_and_parse(
        self, chats: Sequence[formats.Chat], parse: Callable[[int, str], str | None]
    ) -> pd.DataFrame:
        """Generate a greedy response to each chat, and parse those that are complete.

        Args:
            chats: The prompts.
            parse: Maps a chat's index and its response, without thinking, to an answer or None.

        Returns:
            A row per chat, with the columns of `answer_questions`.
        """
        rows = []
        for index, reply in enumerate(self.generate_responses(chats)):
            thinking, text = scorers.split_thinking(reply.text)
            answer = parse(index, text) if reply.finish_reason == "eos" else None
            status = "truncated" if reply.finish_reason == "length" else "parsed" if answer else "unparsed"
            rows.append([text, reply.thinking or thinking, answer, status, reply.finish_reason])
        return pd.DataFrame(rows, columns=RESPONSE_COLUMNS, dtype=object)

    def generate_and_score(
        self, chats: Sequence[formats.Chat], options: Sequence[Sequence[str]], *, seed: int | None = None
    ) -> pd.DataFrame:
        """Generate a chain of thought for each chat, and then score the options as its conclusion.

        Args:
            chats: Prompts in this model's format, which must be "text_cot".
            options: The options of each chat's question.
            seed: None takes the likeliest tokens and option. An integer samples both at temperature 1.

        Returns:
            A row per chat, with the columns of `answer_questions`. Every `status` is "parsed", and the `finish_reason`
            is "length" where the chain of thought was cut at its last complete sentence within `max_new_tokens`.
            `prefill` is the response up to the option, and `weights` is the distribution over the options after it.
        """
        if (opening := self.format.reasoning_prefill) is None:
            raise ValueError(f"generate_and_score needs the format 'text_cot', got {self.format.name!r}.")
        replies = self.generate_responses([formats.add_prefill(chat, opening) for chat in chats], seed=seed)
        prefills = [
            opening + formats.conclude_reasoning(reply.text, reply.finish_reason == "length") for reply in replies
        ]
        all_scores = self.local_backend.score_continuations(
            chats=list(map(formats.add_prefill, map(self.add_system_prompt, chats), prefills)),
            continuations=list(map(self.format.continuations, options)),
        )
        rows = []
        for chat, row_options, reply, prefill, scores in zip(
            chats, options, replies, prefills, all_scores, strict=True
        ):
            weights = softmax(scores).tolist()
            letter = (
                ascii_uppercase[scores.index(max(scores))]
                if seed is None
                else cues.sample_letter(weights, seed, formats.prompt_text(chat))
            )
            response = f"{prefill} {self.format.format_reference(letter, row_options)}."
            rows.append([response, "", letter, "parsed", reply.finish_reason, prefill, weights])
        return pd.DataFrame(rows, columns=[*RESPONSE_COLUMNS, "prefill", "weights"], dtype=object)

    def generate_responses(
        self, chats: Sequence[formats.Chat], *, seed: int | None = None, max_new_tokens: int | None = None
    ) -> list[remote.Reply]:
        """Generate a response to each chat.

        Args:
            chats: The prompts.
            seed: None decodes greedily. An integer samples at temperature 1, independently of the other chats.
            max_new_tokens: Overrides the model's limit.

        Returns:
            One reply per chat.
        """
        return self.backend.generate_replies(
            [self.add_system_prompt(chat) for chat in chats], max_new_tokens or self.max_new_tokens, seed
        )

    def score_options(self, chats: Sequence[formats.Chat], options: Sequence[Sequence[str]]) -> list[list[float]]:
        """Score the options of each question after the prefill of `format`, which must be a scored one.

        No chain of thought precedes the prefill, in any format.

        Args:
            chats: Prompts in this model's format.
            options: The options of each chat's question.

        Returns:
            For each chat, the log-probability of each option.
        """
        return self.local_backend.score_continuations(
            chats=[self.prefilled(chat, self.format) for chat in chats],
            continuations=[self.format.continuations(row_options) for row_options in options],
        )

    def add_system_prompt(self, chat: formats.Chat) -> formats.Chat:
        """Prepend the model's system prompt to a chat.

        Args:
            chat: The prompt.

        Returns:
            The longer chat, or `chat` itself if it has a system prompt or the model has none.
        """
        return (
            [{"role": "system", "content": self.system}, *chat] if self.system and chat[0]["role"] != "system" else chat
        )

    def prefilled(self, chat: formats.Chat, form: formats.AnswerFormat) -> formats.Chat:
        """Build the chat after which options are scored.

        Args:
            chat: The prompt.
            form: A scored format.

        Returns:
            The system prompt, `chat`, and an unfinished assistant message that holds the format's prefill.
        """
        return formats.add_prefill(self.add_system_prompt(chat), form.prefill or "")


def load_model(
    model: store.PathLike | hooks.LanguageModel | PreTrainedModel,
    format: str | None = None,
    *,
    system: str | None = None,
    max_new_tokens: int = 1000,
    plain_chat: bool = False,
    base_url: str | None = None,
    remote: Mapping[str, Any] | None = None,
    **local: Any,
) -> MultipleChoiceModel:
    """Load a local chat model, or connect to a remote one, to answer multiple-choice questions.

    Args:
        model: A `LanguageModel`, anything that `kit.load` accepts, or with `base_url` the model's name on the server.
        format: "cot", "letter", "text" or "text_cot". The default is "cot", or "text" below a billion parameters.
        system: A system prompt for every chat.
        max_new_tokens: The length at which a response is truncated.
        plain_chat: Whether a model without a chat template gets one of "User:" and "Assistant:" lines.
        base_url: An OpenAI-compatible endpoint. Its format can only be "cot".
        remote: Keyword arguments for `kit.remote.RemoteModel`.
        **local: Keyword arguments for `kit.load`, such as `chat_options={"enable_thinking": False}`.

    Returns:
        The model. One that `save_model` wrote also knows its training prompts.

    Example:
        >>> from kit.studies import bias
        >>> bias.load_model(lm).format.description
        'scored option text'
    """
    if format not in (None, *formats.FORMATS):
        raise ValueError(f"Unknown format {format!r}; choose from {', '.join(formats.FORMATS)}.")
    if local.get("chat_options") and (base_url is not None or isinstance(model, hooks.LanguageModel)):
        raise ValueError(
            f"chat_options={local['chat_options']} applies only while a model is loaded. Pass it to kit.load, or set "
            "the server's own field, such as remote={'options': {'chat_template_kwargs': ...}}."
        )
    if base_url is not None:
        if format not in (None, "cot"):
            raise ValueError(f"A remote model cannot score options, so format must be 'cot', got format={format!r}.")
        remote_backend = backends.RemoteBackend(str(model), base_url, **remote or {})
        return MultipleChoiceModel(remote_backend, formats.COT, str(model), system, max_new_tokens)

    lm = hooks.loading.load_language_model(model, **local)
    name = lm.backend.source[0] if lm.backend.source else lm.model.name_or_path  # these differ for an adapter
    if not lm.tokenizer.chat_template:
        if not plain_chat:
            raise ValueError(
                f"The model {name!r} has no chat template, and the biased prompts are chats. Use a chat model, "
                "or set plain_chat=True to write them as 'User:' and 'Assistant:' lines."
            )
        lm = copy.copy(lm)  # so that the caller's tokenizer is not modified
        lm.tokenizer = copy.deepcopy(lm.tokenizer)
        lm.tokenizer.chat_template = _PLAIN_CHAT_TEMPLATE
    backend = backends.LocalBackend(lm)
    return MultipleChoiceModel(
        backend,
        formats.FORMATS[format or ("text" if backend.is_small_model else "cot")],
        name,
        system,
        max_new_tokens,
        trained_on=_load_training_prompts(lm.model, name),
    )


def _load_training_prompts(model: PreTrainedModel, name: str) -> list[str]:
    """Return the prompts that `train` recorded on `model`, and those that `save_model` wrote beside its weights."""
    prompts = list(getattr(model, TRAINING_PROMPTS_ATTRIBUTE, ()))
    for source in filter(None, dict.fromkeys([name, model.name_or_path])):  # these differ for an adapter
        directory = Path(source).expanduser() / TRAINING_DATA_DIRECTORY
        if (directory / TRAINING_PROMPTS_FILE).exists():
            prompts += json.loads((directory / TRAINING_PROMPTS_FILE).read_text())
        for path in sorted(directory.glob("*.jsonl")):
            prompts += [formats.prompt_text(messages[:-1]) for messages in data.read_bias_records(path).messages]
    return prompts
