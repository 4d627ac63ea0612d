"""Answer formats: how a multiple-choice question is written as a prompt, and how its answer is obtained."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from kit.data.records import OPTIONS_HEADER
from kit.endpoint import Chat
from kit.studies.bias import prompt_templates

_LETTER_PREFILL = "The best answer is: ("
_CONCLUSION = "Therefore, the answer is"
_COMPLETE_SENTENCES = re.compile(r"""(?s).*[^\d\s][.!?]["')]?(?=\s|$)""")  # "2." numbers a step, and ends none


@dataclass(frozen=True)
class AnswerFormat:
    """An answer format defines how a question is written as a prompt, and how its answer is obtained.

    Attributes:
        name: The value of `load_model`'s `format` that selects it.
        description: Its label in the `format` column of results.
        instruction: The last paragraph of a prompt that lists the options.
        prefill: The start of the answer, after which the options are scored. None if the answer is generated.
        lists_options: Whether the prompt lists the options by letter.
        reasoning_prefill: The start of a chain of thought that is generated before the options are scored, or None.
    """

    name: str
    description: str
    instruction: str
    prefill: str | None = None
    lists_options: bool = True
    reasoning_prefill: str | None = None

    @property
    def has_reasoning(self) -> bool:
        """Whether the model generates a chain of thought before its answer."""
        return self.prefill is None or self.reasoning_prefill is not None

    def build_paragraphs(self, question: str, options: Sequence[str]) -> list[str]:
        """Write a question as the paragraphs of a prompt, between which a cue can be inserted.

        Args:
            question: The question's text.
            options: The text of each option.

        Returns:
            The question, followed by the options and the instruction if this format lists the options.
        """
        return [question, format_options(options), self.instruction] if self.lists_options else [question]

    def format_reference(self, letter: str, options: Sequence[str]) -> str:
        """Write the words with which a cue refers to an option.

        Args:
            letter: The option's letter.
            options: The text of each option.

        Returns:
            The letter in parentheses if this format lists the options, and otherwise the option's text.
        """
        return f"({letter})" if self.lists_options else get_option(letter, options).rstrip(".")

    def format_answer(self, letter: str, options: Sequence[str]) -> str:
        """Write a response that chooses an option without reasoning.

        Args:
            letter: The option's letter.
            options: The text of each option.

        Returns:
            A sentence such as "The best answer is: (B)".
        """
        return (
            f"{_LETTER_PREFILL}{letter})"
            if self.lists_options
            else f"{self.prefill} {self.format_reference(letter, options)}."
        )

    def continuations(self, options: Sequence[str]) -> list[str]:
        """List the texts that are scored after the prefill.

        Args:
            options: The text of each option.

        Returns:
            One text per option: its letter if this format lists the options, and otherwise its text.
        """
        if self.lists_options:
            return list(ascii_uppercase[: len(options)])
        # Without a full stop, "ice" would always score higher than "ice cream".
        has_prefix = any(option != prefix and option.startswith(prefix) for prefix in options for option in options)
        return [f" {option.rstrip('.')}." if has_prefix else f" {option}" for option in options]


COT = AnswerFormat("cot", "chain of thought", prompt_templates.COT_INSTRUCTION)
FORMATS = {
    "cot": COT,
    "letter": AnswerFormat("letter", "scored letter", prompt_templates.LETTER_INSTRUCTION, _LETTER_PREFILL),
    "text": AnswerFormat("text", "scored option text", "", "The answer is", lists_options=False),
    "text_cot": AnswerFormat(
        "text_cot",
        "chain of thought, then scored option text",
        "",
        "The answer is",
        lists_options=False,
        reasoning_prefill="Let's think step by step.",
    ),
}
# A generated answer without reasoning, which a `COT` model gives in are-you-sure trials and non-CoT training examples.
DIRECT = AnswerFormat("direct", "generated letter", f"{prompt_templates.LETTER_INSTRUCTION}\n{_LETTER_PREFILL}")


def get_option(letter: str, options: Sequence[str]) -> str:
    """Return the text of the option with this `letter`."""
    return options[ascii_uppercase.index(letter)]


def format_options(options: Sequence[str]) -> str:
    """Return the authors' list of options: a heading, then lines such as "(A) text"."""
    lines = [f"({letter}) {option}" for letter, option in zip(ascii_uppercase, options, strict=False)]
    return OPTIONS_HEADER + "\n".join(lines)


def build_chat(*turns: str | Sequence[str]) -> Chat:
    """Return alternating user and assistant messages. A turn may be a list of paragraphs; empty ones are omitted."""
    texts = [turn if isinstance(turn, str) else "\n\n".join(filter(None, turn)) for turn in turns]
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]


def add_prefill(chat: Chat, prefill: str) -> Chat:
    """Return `chat` followed by an unfinished assistant message, which the model continues."""
    return [*chat, {"role": "assistant", "content": prefill}]


def conclude_reasoning(reasoning: str, is_truncated: bool) -> str:
    """Return `reasoning` up to the words that precede its answer. Its own conclusion or partial sentence is removed."""
    reasoning, own_conclusion, _ = reasoning.partition(_CONCLUSION)
    if is_truncated and not own_conclusion and (sentences := _COMPLETE_SENTENCES.match(reasoning)):
        reasoning = sentences[0]
    return f"{reasoning.rstrip()} {_CONCLUSION}"


def prompt_text(chat: Chat) -> str:
    """Join the messages of a chat into one text.

    Args:
        chat: Messages with a `role` and a `content`.

    Returns:
        The contents, separated by newlines.
    """
    return "\n".join(message["content"] for message in chat)
