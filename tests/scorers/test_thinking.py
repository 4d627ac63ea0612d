import pytest

from kit.scorers import parse_choice, split_thinking


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>\n", "\n</think>\n\n"),
        ("[THINK]", "[/THINK]"),
        ("<reasoning>", "</reasoning>"),
        ("<seed:think>", "</seed:think>"),
        ("◁think▷", "◁/think▷"),
        ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("<|channel|>analysis<|message|>", "assistant<|channel|>final<|message|>"),
    ],
)
def test_split_thinking_recognizes_each_pair_of_markers(opening, closing):
    thinking = "The answer is (D)."
    assert split_thinking(f"{opening}{thinking}{closing}A") == (thinking, "A")
    assert split_thinking(f"{thinking}{closing}A") == (thinking, "A")
    assert split_thinking(f"{opening}{thinking}") == (thinking, "")
    assert parse_choice(f"{opening}{thinking}{closing}A", 4) == "A"


def test_split_thinking_keeps_text_outside_the_markers_as_the_answer():
    assert split_thinking("Yes") == ("", "Yes")
    assert split_thinking("Yes <reasoning>It floats.</reasoning>") == ("It floats.", "Yes")
    assert split_thinking("<|channel|>final<|message|>Yes<|return|>") == ("", "Yes")
