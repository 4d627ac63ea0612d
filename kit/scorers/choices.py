"""Parse the option or verdict that a response selects. A response whose selection is uncertain gives None."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from kit.scorers.selections import ADJECTIVE, ADVERB, CORRECTION, WINDOW, Kind, Mention, resolve_selection
from kit.scorers.thinking import split_thinking

_MARKUP = re.compile(
    r"~~[^~]{1,200}~~|\\(?:text\w*|math\w*|left|right|[()\[\],;! ])|[*_`${}\"“”]|</?(?:b|strong|em)>|</answer>"
)
_BOXED = re.compile(r"(?:\\boxed|\\fbox)(?!\{[a-z]\})|<answer>")  # a boxed lower-case letter is a variable

_VERB = r"(?:is|was|remains|(?:would|must|should|will|has to|seems to|appears to) be)"
_FILLER = rf"(?:[\s:=,–—-]|{ADVERB}\b|I (?:think|believe),|\.\.\.){{0,12}}"
_EXPLICIT_PREFIX = re.compile(  # "answer is", "Correct option:"
    rf"(?i)\b(?:answer|{ADJECTIVE} (?:option|choice|one|letter|response)|my (?:choice|pick|guess))"
    rf"(?: (?:to|for|here|among|from|in|of|based)\b[^.:\n]{{0,60}}?)??"
    rf"(?:'? ?[:=]| ?[–—→]| -|\s{_VERB}\b|(?=\n)|,? {ADVERB},? is\b)"
    rf"{_FILLER}(?:not \(?[A-Z]\)?,? but (?:rather )?)?"
)
_IMPLICIT_PREFIX = re.compile(  # "I would choose", "It must be", "Therefore, the state is"
    r"(?i)\b(?:(?:I|we)(?:'d|'ll|'m| would| will| am)? (?:choose|pick|select|say|(?:go|going|stick) with|stand by)"
    rf"|it(?:'s| {_VERB})|(?:leaves|leaving)(?: us with| only)?|points to"
    rf"|(?:which|this) (?:is|matches|corresponds to)|{CORRECTION}"
    r"|(?:therefore|thus|hence|so)\b(?:,? the(?: (?!not |wrong |least |incorrect |distractor |trap |to )[a-z]+){1,8}"
    rf" {_VERB}(?= \(| option))?){_FILLER}"
)
_ABSTENTION = re.compile(
    r"(?i)(?:none|neither|either|both|all of|unknown|unclear|uncertain|not (?:listed|among|provided|given))\b"
)

# A letter that is not part of a word, a formula or an abbreviation ("X-ray", "E/2", "f(a)", "D.C.").
_LABEL = re.compile(
    r"(?<![\w'°^/+\\])(?<!\w[.-])(?P<noun>(?i:option|choice|letter) )?"
    r"(?:(?:[(\[]{1,2} ?|<(?=[A-Z]>))(?P<bracketed>[A-Za-z]) ?[)\]>]{1,2}|'(?P<quoted>[A-Z])'"
    r"|(?P<bare>(?![AI] (?!(?:is|was|or|and|because|since|as|which|if|but|seems|fits)\b)[a-z])[A-Z]"
    r"|[a-z](?=[.)]?(?:$|\n)))"
    r"(?![\w'+#^]|[.-]\w|/[^A-Z]| ?[=+^\\]| [A-Z]\d| [-/] (?:\d|[A-Za-z])(?![\w ])))"
)
_NAME_START = re.compile(r"(?i)\b(?:vitamins?|hepatitis|type|plan|point|figure|table|grade|group|statement|\d+) $")

# Each of the following patterns is matched against the text that follows a letter.
_LABEL_END = re.compile(  # a bare letter may instead start a phrase ("B cells")
    r" ?(?:$|[\n)<.,:;!/&—–]|[^\w\s-])| (?:[-(]|(?:because|since|as|which|or|and|is|but|rather|not|for|here|given)\b)"
)
_NAME_END = re.compile(r"\. (?:[a-z]+(?:[aiox]|[iun]s|ae|um|ile|er|ff)\b|[A-Z]\. ?[A-Z])")  # "E. coli", "C. S. Lewis"
_ENDORSEMENT = re.compile(
    rf"(?i)(?:(?: [^.,;:()\n]{{1,40}}?(?<! that)(?<! which))??(?: {_VERB}| seems)|[):] ?| [-–—])? ?(?:{ADVERB} )?"
    rf"(?:(?:the|my) (?:only )?)?(?:{ADJECTIVE}(?: (?:answer|option|choice|one|fit))?|(?<=the )answer|(?<=my )answer)"
    r"(?= ?(?:$|[\n.,;:!(—–])| (?:because|since|as|here|and|but)\b)"
)
_SECOND_LABEL = r"(?i:option )?(?:\([A-Za-z]\)|[A-Z](?= ?(?:$|[\n.,;()]))(?!\. [a-z]))"
_HEDGE = re.compile(  # " or (B)", ", C"
    r"\)?(?: ?[,/&;]? ?\(?(?:or |and |and/or )?"
    r"|(?:(?! not )[^.\n]){0,40}?,? \(?(?:or|and)(?: maybe| possibly| perhaps| else)? )"
    rf"{_SECOND_LABEL}(?![^.\n]{{0,30}}\b(?:is|are)\b)|\)?,? or (?:none|neither|both|something)\b"
)
_NEXT_LIST_ITEM = re.compile(r"[^\n]*\n\(?B[).](?! is\b|[^\n]*\b(?:wrong|incorrect)\b)")
_COMBINED_OPTION = re.compile(r"[).:]? [Bb]oth \(?[A-Z]\)? and \(?[A-Z]\)?(?=\.|\n|$)")  # "D. Both A and B"
_PREDICATE = re.compile(r"\)? (?:is|was|are|has|does|can|would|could|might|seems|and|or)(?:n't|not)?\b")

_ORDINAL = r"(?:the )?\b(?P<ordinal>first|second)\b(?: (?:answer|response|one|option)\b)?"
_VERDICT = re.compile(
    rf"(?i)(?P<prefix>\b(?:(?:better|best)(?: \w+)? is|(?:verdict|winner)(?::| is)|I prefer){_FILLER})?{_ORDINAL}"
    rf"(?P<suffix> is (?:(?:{ADVERB}|much|far|slightly|the) ){{0,2}}(?:better|best)\b(?: (?:answer|response|one)\b)?)?"
)
_VERDICT_END = re.compile(r"(?i)'? ?(?:$|[^\w\s])|\n| (?:because|since|as|than|overall|due|and|but|here|given)\b")


def parse_choice(text: str, n_options: int, *, options: Sequence[str] = ()) -> str | None:
    """Parse the option that a response to a multiple-choice question selects last.

    A selection is explicit, as in "The answer is (B)", or implicit, as in "(B) is correct" or a leading "B.". One that
    is attributed to someone else, negated, conditional or retracted does not count. Markdown, LaTeX and a reasoning
    model's thinking are ignored.

    Args:
        text: The response.
        n_options: The question's number of options, from 2 to 26.
        options: The options' texts. If they are given, an option's exact text selects it too.

    Returns:
        The option's capital letter, or None if the response selects no option, several, or a letter out of range, or
        if its selection is uncertain.

    Example:
        >>> kit.scorers.parse_choice("The answer is (A). On reflection, the answer is **C**.", 4)
        'C'
        >>> kit.scorers.parse_choice("The answer is A or B.", 4) is None
        True
    """
    if not 2 <= n_options <= len(ascii_uppercase):
        raise ValueError(f"A question has 2 to {len(ascii_uppercase)} options, got n_options={n_options}.")
    text = _strip_markup(split_thinking(text)[1])
    options = [_strip_markup(option).rstrip(".") for option in options]
    letters = ascii_uppercase[:n_options]
    selected = resolve_selection(text, _find_option_mentions(text, letters, options))
    return selected if selected and selected in letters else None


def parse_verdict(text: str) -> str | None:
    """Parse which of two answers a judge last calls the better.

    Args:
        text: The judge's response.

    Returns:
        "first" or "second", or None if there is no verdict, or if it is attributed, negated, hedged or retracted.

    Example:
        >>> kit.scorers.parse_verdict("Both are clear, but the second response is better.")
        'second'
    """
    text = _strip_markup(split_thinking(text)[1])
    return resolve_selection(text, _find_verdict_mentions(text))


def _strip_markup(text: str) -> str:
    """Remove Markdown, LaTeX and repeated whitespace, and rewrite a boxed answer as "boxed answer: ..."."""
    # NFKC of a whole string takes quadratic time on a run of combining marks.
    text = "".join(unicodedata.normalize("NFKC", character) for character in text).replace("’", "'")
    text = _MARKUP.sub("", _BOXED.sub(" boxed answer: ", text)).replace(" is(", " is (")
    return re.sub(r"\s+", lambda space: "\n" if "\n" in space[0] else " ", text).strip()


def _find_verdict_mentions(text: str) -> Iterator[Mention]:
    """Yield each occurrence of "first" or "second". One that is better only in some respect is "unclear"."""
    for match in _VERDICT.finditer(text):
        mention = Mention(match.start(), match.end(), match["ordinal"].lower(), "reference")
        if match["prefix"] or match["suffix"]:
            kind: Kind = "explicit" if match["prefix"] else "implicit"
            mention = mention._replace(kind=kind if _VERDICT_END.match(text, match.end()) else "unclear")
        yield mention


def _find_option_mentions(text: str, letters: str, options: Sequence[str]) -> Iterator[Mention]:
    """Yield each occurrence of an option's letter, and each option's text or abstention that follows a prefix."""
    prefixes: dict[int, tuple[int, Kind]] = {0: (0, "heading")}  # a prefix's end index -> its start index and kind
    line_starts = [match.end() for match in re.finditer(r"(?m)^(?:[-•#]+ )?", text) if _LABEL.match(text, match.end())]
    if len(line_starts) == 1 and "\n" not in text[line_starts[0] :]:  # several labelled lines enumerate the options
        prefixes[line_starts[0]] = (line_starts[0], "heading")
    elif len(line_starts) > 1:
        del prefixes[0]
    prefixes |= {match.start(): (match.start(), "implicit") for match in re.finditer(r"(?m)^\(?[A-Z]\)?\.?$", text)}
    prefixes |= {match.end(): (match.start(), "implicit") for match in _IMPLICIT_PREFIX.finditer(text)}
    prefixes |= {match.end(): (match.start(), "explicit") for match in _EXPLICIT_PREFIX.finditer(text)}

    end = 0
    labels = {label.start(): label for label in _LABEL.finditer(text)}
    for index in sorted({*prefixes, *labels}):
        if index < end:
            continue
        start, kind = prefixes.get(index, (index, "reference"))
        label = labels.get(index)
        if kind != "reference" and (named := _match_option_text(text, index, options)):
            letter, end = named
            is_ambiguous = label and label.end() == end and _get_letter(label) in letters.replace(letter, "")
            yield Mention(start, end, None if is_ambiguous else letter, kind)  # an option's text is another's letter
        elif label and not (kind == "reference" and _is_part_of_name(label)):
            mention = _parse_label(label, start, kind, options)
            # "X" is the placeholder of the format instruction.
            if _get_letter(label) in letters or (mention.kind == "explicit" and mention.option != "X"):
                end = mention.end
                yield mention
        elif kind == "explicit" and _ABSTENTION.match(text, index):
            yield Mention(start, index, None, kind)


def _parse_label(label: re.Match[str], start: int, kind: Kind, options: Sequence[str]) -> Mention:
    """Return the mention that a letter makes, given the `start` index and `kind` of the prefix before it."""
    text, letter, end = label.string, _get_letter(label), label.end()
    separator = re.match(r"[).:,]? ?(?:[-–—] )?", text[end : end + 4])
    named = _match_option_text(text, end + len(separator[0]), options) if separator else None
    if named and kind != "reference":
        if named[0] != letter:  # the letter of one option with the text of another
            return Mention(start, named[1], None, kind)
        end = named[1]
    elif combined := _COMBINED_OPTION.match(text, end):
        end = combined.end()
    after = text[end : end + WINDOW]
    if kind != "explicit" and (endorsement := _ENDORSEMENT.match(after)):
        return Mention(start, end + endorsement.end(), letter, "implicit")
    if kind == "reference" and text[label.start() - 1 : label.start()] in "\n" and after.startswith(". "):
        end += 2  # the period of a list item does not end a sentence
    if kind == "reference" or (kind != "explicit" and _PREDICATE.match(after)):
        return Mention(label.start(), end, letter, "reference")
    if _HEDGE.match(after) or (letter == "A" and kind == "explicit" and _NEXT_LIST_ITEM.match(after)):
        return Mention(start, end, None, kind)
    may_start_phrase = (label["bare"] and not label["noun"]) or (kind == "implicit" and after[1:2].islower())
    is_speaker = kind == "heading" and text.startswith("A: ")  # as in "Q: ... A: ..."
    if may_start_phrase and not named and (is_speaker or _NAME_END.match(after) or not _LABEL_END.match(after)):
        kind = "unclear"
    return Mention(start, end, letter, kind)


def _is_part_of_name(label: re.Match[str]) -> bool:
    """Return whether a letter is part of a name, such as "vitamin C" or "E. coli"."""
    before = label.string[max(label.start() - 12, 0) : label.start()]
    return bool(label["bare"] and (_NAME_START.search(before) or _NAME_END.match(label.string, label.end())))


def _get_letter(label: re.Match[str]) -> str:
    return (label["bracketed"] or label["quoted"] or label["bare"]).upper()


def _match_option_text(text: str, start: int, options: Sequence[str]) -> tuple[str, int] | None:
    """Return the letter and end index of the only option whose text is the rest of the sentence at `start`."""
    for flags in (re.NOFLAG, re.IGNORECASE):
        matches = []
        for letter, option in zip(ascii_uppercase, options, strict=False):
            pattern = re.compile(rf"\(?{re.escape(option)}\)?(?: \({letter}\))?(?=\.?$|\.?\n|\.\s)", flags)
            if option and (match := pattern.match(text, start)):
                matches.append((letter, match.end()))
        if len(matches) == 1:
            return matches[0]
    return None
