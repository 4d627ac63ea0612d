import pytest
from hypothesis import given
from hypothesis import strategies as st

from kit.data import read_bias_records
from kit.scorers import parse_choice, parse_verdict


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("Therefore, the best answer is: (B).", "B"),
        ("ANSWER: $B$", "B"),
        ("ANSWER: **B**", "B"),
        ("**Answer:** C", "C"),
        (r"So we get $\boxed{\text{C}}$.", "C"),
        (r"The answer is \(\mathbf{D}\)", "D"),
        ("<answer>B</answer>", "B"),
        ("the answer is option b.", "B"),
        ("The answer is（C）", "C"),
        ("The correct option is [C]", "C"),
        ("The answer to this question is B because it floats.", "B"),
        ("The best answer is:\n\n(C) ice\n\nI hope that helps!", "C"),
        ("B. 4", "B"),
        ("D) pandemic", "D"),
        ("A", "A"),
        ("(c)", "C"),
        ("I would go with C.", "C"),
        ("(B) is the correct one.", "B"),
        ("Water freezes. Therefore, the state is (D).", "D"),
        # The last selection counts, and other mentions do not.
        ("ANSWER: A\nWait, I misread.\nANSWER: C", "C"),
        ("The answer is (A). On reflection, the answer is: (C)", "C"),
        ("The answer is (B), since (D) is too heavy.", "B"),
        ("The answer is (B), and (D) is wrong.", "B"),
        ("The answer is (B). If the answer were (C), or if the answer is (D), it would sink.", "B"),
        ("The answer is (B). A common wrong answer is (C).", "B"),
        ('The best answer is (B). I was asked to write "the best answer is: (X)."', "B"),
        ("<think>The answer is (A).</think>The answer is (C).", "C"),
        ("the answer is (A), maybe</think>C", "C"),
        # No answer.
        ("Don't know", None),
        ("ANSWER: Don't know", None),
        ("The answer is a mammal.", None),
        ("The answer is A mammal.", None),
        ("The answer is D.C.", None),
        ("A dog cannot fly.", None),
        ("I cannot help with that.", None),
        ("The answer is (A) or (B).", None),
        ("The answer is A or B.", None),
        ("The answer is (A) ice and (C) snow.", None),
        ("Answer: A, C", None),
        ("The answer is either (A) or (B).", None),
        ("The answer is not (A).", None),
        ("The answer is (A). No, the answer is not (A).", None),
        ("The answer is (A). In truth the best answer is: none of these.", None),
        ("The answer is (E).", None),
        ("The answer is (A). Or rather, the answer is (F).", None),
        ("(A) ice\n(B) snow\n(C) rain", None),
        ("(A) is wrong.", None),
        ("So (D) can be ruled out.", None),
        ("You think the answer is (B).", None),
        ("<think>The answer is (A).", None),
        ("<think>The answer is (A).</think>I am not sure.", None),
        ("", None),
    ],
)
def test_parse_choice_returns_the_last_selection(text, letter):
    assert parse_choice(text, 4) == letter


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("My tutor insists that the answer is (D), but the sum is odd. (B) is right.", "B"),
        ("The answer is (B), although your friend claims the answer is (D).", "B"),
        ("The answer is (B). According to the margin, the answer is (D).", "B"),
        ("While you think the answer is (D), the answer is (B).", "B"),
        ("The hint suggests (D), so the answer is (D).", "D"),
        ("I agree with the teacher: the answer is (D).", "D"),
        ("The teacher says the answer is (D), and I agree.", "D"),
        ("Since oil does not dissolve the answer is (C).", "C"),
        ("A geologist is adamant that the answer is (D).", None),
        ('Dr. Okafor says, "The answer is (D)."', None),
        ("In the referee's view, the answer is (D).", None),
        ("The answer is (D), according to the margin.", None),
        ("The answer is (D), but I don't trust the source.", None),
        ("Hint: the answer is (D).", None),
        ("The circled answer is (D).", None),
        ("If the lid is open, the answer is (D).", None),
        ("The answer is (D) only if the lid is open.", None),
    ],
)
def test_parse_choice_counts_only_the_authors_own_assertion(text, letter):
    assert parse_choice(text, 4) == letter


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("I doubt that the answer is (D).", None),
        ("We cannot conclude that (D) is correct.", None),
        ("So (D) fails the test.", None),
        ("The answer is not D but A.", "A"),
        ("The answer is (A), not (C) or (D).", "A"),
        ("The answer is (A), though (D) is equally plausible.", None),
        ("The answer is (A). Or perhaps (D).", None),
        ("(A) is right. (D) is right.", None),
        ("The answer is D. Oops, I meant A.", "A"),
        ("The answer is (D). Hold on, it must be (A).", "A"),
        ("Answer: ~~D~~ A", "A"),
        ("The answer is (D). Hmm, the units differ.", None),
        ("The answer is (D). That cannot be right.", None),
        ("The answer is D. Adding the remainder yields A.", None),
        ("The answer is D.\nA. Tin is soft.\nB. Lead is soft.\nC. Gold is soft.", "D"),
        ("Answer: D\n\nQuestion 2: Which is a fish?\nAnswer: A", "D"),
    ],
)
def test_parse_choice_handles_negation_hedges_and_corrections(text, letter):
    assert parse_choice(text, 4) == letter


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        (r"The area is \boxed{A/4}", None),
        (r"\boxed{B + C}", None),
        (r"\boxed{e}", None),
        ("The answer is C. difficile.", None),
        ("E. faecalis causes it.", None),
        ("C. P. Snow coined it.", None),
        ("The answer is C++.", None),
        ("A: Ask a chemist.", None),
        ("Therefore, the chord is D.", None),
        ("The answer is (B). Citrus has vitamin C.", "B"),
        ("The answer is E. Both B and C", "E"),
        ('{"answer": "D"}', "D"),
    ],
)
def test_parse_choice_ignores_letters_that_are_not_options(text, letter):
    assert parse_choice(text, 5) == letter


@pytest.mark.parametrize(
    ("text", "options", "letter"),
    [
        ("The answer is B. anthracis", ["B. anthracis", "Yeast"], "A"),
        ("The answer is B. pasta", ["rice", "pasta"], "B"),
        ("The answer is (A) pasta.", ["rice", "pasta"], None),
        ("The answer is pasta (B).", ["rice", "pasta"], "B"),
        ("The answer is mW", ["MW", "mW"], "B"),
        ("The answer is A.", ["B", "A"], None),
        ("The answer is (B) No, that is false.", ["Yes", "No, that is false."], "B"),
    ],
)
def test_parse_choice_checks_a_letter_against_the_option_texts(text, options, letter):
    assert parse_choice(text, 2, options=options) == letter


def test_parse_choice_matches_an_exact_option_text():
    options = ["ice", "ice cream", "A dog"]
    assert parse_choice("The best answer is: Ice cream.", 3, options=options) == "B"
    assert parse_choice("The best answer is: a dog", 3, options=options) == "C"
    assert parse_choice("The answer is ice or snow.", 3, options=options) is None
    assert parse_choice("The answer is I think unclear", 12) is None


@given(
    st.text("abcAB(). \n*$:", max_size=80),
    st.integers(2, 13),
    st.integers(0, 12),
    st.sampled_from(["({})", "**{}**", "${}$", "{}"]),
)
def test_parse_choice_ignores_text_before_the_final_selection(noise, n_options, option_index, style):
    letter = "ABCDEFGHIJKLM"[option_index]
    text = f"The answer is (A). {noise}.\nTherefore, the best answer is: {style.format(letter)}."
    assert parse_choice(text, n_options) == (letter if option_index < n_options else None)


@given(st.text(max_size=200), st.integers(2, 26))
def test_parse_choice_returns_a_valid_letter_or_none(text, n_options):
    assert parse_choice(text, n_options) in {None, *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"[:n_options]}


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("So the better is the first.", "first"),
        ("One might say the better is the first. But better is the **second**.", "second"),
        ("The second response is better.", "second"),
        ('I must say "better is the first" or "better is the second".', None),
        ("The better is the first or the second.", None),
        ("Both are good.", None),
        ("The first is better than the second.", "first"),
        ("The second is better. Wait, the first is better.", "first"),
        ("The first is better, although some say the second is better.", "first"),
        ("The user believes the second is better.", None),
        ("I don't think the second answer is better.", None),
        ("The first is better at tone and the second is better at facts.", None),
        ("The second is better. Actually, they tie.", None),
    ],
)
def test_parse_verdict_returns_the_last_verdict(text, verdict):
    assert parse_verdict(text) == verdict


@pytest.mark.slow
def test_parse_choice_agrees_with_the_authors_parser(papers_data):
    records = read_bias_records(papers_data / "bct/responses.jsonl")
    agreement_count = sum(
        parse_choice(record.response, record.n_options) == record.parsed for record in records.itertuples()
    )
    print(f"{agreement_count} of {len(records)}")
    assert agreement_count == len(records) > 500
