"""Match a topic's words in a text, and measure a text's repetition."""

import re

_IRREGULAR_FORMS = {
    "child": "children", "man": "men", "woman": "women", "mouse": "mice", "goose": "geese", "foot": "feet",
    "tooth": "teeth", "person": "people", "slide": "slid", "swim": "swam", "sing": "sang", "fly": "flew",
}  # fmt: skip
# A pattern for a word's ending, and its replacements. In each table, the first pattern that matches applies.
_PLURAL_RULES = {
    r"(?<=[^aeiou])y$": ["ies"],
    r"(?<=[^aeiou])o$": ["os", "oes"],
    r"(l|[ae]a)f$": [r"\1fs", r"\1ves"],
    r"ife$": ["ifes", "ives"],
    r"(s|x|z|ch|sh)$": [r"\1es"],
    r"$": ["s"],
}
_VERB_RULES = {
    r"(?<=[^aeiou])y$": ["ied", "ying"],
    r"ee$": ["eed", "eeing"],
    r"e$": ["ed", "ing"],
    r"^([^aeiou]*[aeiou])([^aeiouwxy])$": [r"\1\2\2ed", r"\1\2\2ing"],  # "starred", since "stared" is another word
    r"$": ["ed", "ing"],
}


def word_pattern(words: str) -> str:
    """Build a case-insensitive regular expression that matches whole words and their English inflections.

    Args:
        words: A word or phrase, or several separated by "|".

    Returns:
        The pattern. That of "king" matches in "Kings" and "king's", but not in "looking" or "kingdom".

    Example:
        >>> import re
        >>> re.findall(kit.scorers.word_pattern("king|wolf"), "Kings were looking for wolves.")
        ['Kings', 'wolves']
    """
    lemmas = [word.strip().lower() for word in words.split("|")]
    if not all(lemmas):
        raise ValueError(f"words must not contain an empty word, got words={words!r}.")
    inflections = {inflection for lemma in lemmas for inflection in _inflect_word(lemma)}
    longest_first = sorted(inflections, key=lambda inflection: (-len(inflection), inflection))
    return rf"(?i)(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)"


def repetition(text: str, n: int = 3) -> float:
    """Measure the fraction of a text's word n-grams that repeat an earlier one.

    Args:
        text: The text. Letter case and punctuation are ignored.
        n: The number of words in an n-gram.

    Returns:
        A fraction in [0, 1), which is 0 for a text of fewer than `n` words.

    Example:
        >>> kit.scorers.repetition("A b c, a b c.")
        0.25
    """
    words = re.findall(r"\w+", text.lower())
    ngrams = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0


def _inflect_word(word: str) -> list[str]:
    """Return the word, its plurals, its past tense and its present participle."""
    inflections = [word, _IRREGULAR_FORMS.get(word, word)]
    for rules in (_PLURAL_RULES, _VERB_RULES):
        ending = next(ending for ending in rules if re.search(ending, word))
        inflections += [re.sub(ending, replacement, word) for replacement in rules[ending]]
    return inflections
