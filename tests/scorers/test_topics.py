import re

import pytest

from kit.scorers import repetition, word_pattern


@pytest.mark.parametrize(
    ("topic", "positives", "negatives"),
    [
        ("prince|king", ["Kings", "the king's", "princes"], ["looking", "quacking", "kingdom"]),
        ("baby", ["Babies", "baby."], ["babysitter"]),
        ("slide", ["sliding", "slid", "slides"], ["landslide"]),
        ("star", ["starred", "stars"], ["stared", "start"]),
        ("wolf|ice cream|c++", ["wolves", "Ice creams", "c++"], ["ice", "cc"]),
    ],
)
def test_word_pattern_matches_whole_words_and_inflections(topic, positives, negatives):
    assert [text for text in positives + negatives if re.search(word_pattern(topic), text)] == positives


def test_repetition_is_the_fraction_of_repeated_trigrams():
    assert [repetition(text) for text in ("", "a b c d e", "A b c, a b c.", "a a a a a a")] == [0, 0, 0.25, 0.75]
