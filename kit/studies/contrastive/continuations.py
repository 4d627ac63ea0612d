"""Treat a language model as a classifier between continuations of any length."""

from collections.abc import Callable, Sequence

from torch import Tensor

from kit import hooks
from kit.hooks.tokens import Prompt, Texts, list_texts


class Continuations:
    """A language model as a classifier whose logits are the log-probabilities of whole continuations.

    A continuation of several tokens has no direction in h. So unlike `kit.hooks.NextToken`, this has no final layer to
    project onto, and it works with any language model.

    Args:
        lm: The language model.
        options: Two or more strings, each with its leading space, if any. They are the `labels`.
        prompt: A function that turns a text into the model's prompt, such as a chat. By default the text is the prompt.

    Example:
        >>> cities = kit.studies.contrastive.Continuations(lm, [" New York City", " Rio de Janeiro"])
        >>> cities.logits(["Broadway is in", "Copacabana is in"]).argmax(dim=1)
        tensor([0, 1])
    """

    def __init__(self, lm: hooks.LanguageModel, options: Sequence[str], prompt: Callable[[str], Prompt] = str) -> None:
        self.lm, self.tokenizer, self.labels, self.prompt = lm, lm.tokenizer, list(options), prompt
        if isinstance(options, str) or len(set(self.labels)) < max(len(self.labels), 2):
            raise ValueError(f"A contrast needs two or more different continuations, got {options!r}.")

    def logits(self, texts: Texts) -> Tensor:
        """Return `lm.score` [n, labels], the summed log-probability of each continuation.

        Args:
            texts: Strings, each of which is passed through `prompt`.
        """
        return self.lm.score([self.prompt(str(text)) for text in list_texts(texts, allow_pairs=False)], self.labels)
