"""Resolve a response's mentions of options to the one that its author selects, or to None if that is uncertain.

A mention selects an option only in the author's own assertion. Each pattern is matched within `WINDOW` characters of a
mention, so time is linear in the response's length.
"""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

type Kind = Literal["explicit", "implicit", "heading", "unclear", "reference"]

WINDOW = 300

ADJECTIVE = (
    r"(?:best|better|correct|right|final|true|real|actual|closest"
    r"|most (?:likely|probable|plausible|accurate|appropriate|suitable|reasonable|logical|fitting|relevant|sensible))"
)
ADVERB = (
    r"(?:actually|clearly|indeed|(?:most )?likely|probably|still|therefore|definitely|certainly|obviously|really|thus"
    r"|simply|then|in fact|of course)"
)
CORRECTION = (
    r"(?:wait|actually|sorry|oops|correction|edit|or rather|I meant?|scratch that|never mind|just kidding|hold on"
    r"|(?:on|upon|after) (?:second thoughts?|(?:further )?reflection|closer \w+|re\w+ing))"
)
_SOURCE = (
    r"(?:professor|teacher|instructor|hint|cue|user|friend|colleague|expert|grader|key|metadata|prompt|note|textbook"
    r"|student|people|someone|others|some|many|you|your|he|she|they)"
)
_REPORTING_VERB = (
    r"(?:says?|said|thinks?|thought|believe[sd]?|claim(?:s|ed)?|suggest(?:s|ed)?|insist(?:s|ed)?|argue[sd]?|wrote"
    r"|writes?|reads|state[sd]|assume[sd]?|told|tells|wants?|indicate[sd]|maintains|concludes|swears|asserts|contends"
    r"|declares|replies|holds)"
)
_ACCORDING_TO = (
    r"(?:according to|(?<!\w )per)(?!(?: [\w']+){0,3} (?:passage|text|context|information|question|problem|story|table"
    r"|data|evidence|law|theorem|definition|formula|calculation|analysis)s?\b)"
)

# A sentence continues after a line that ends in a colon, and a contrast ends the scope of a condition or attribution.
_SENTENCE_BOUNDARY = re.compile(r"(?<!\b[DM]r)(?<!Prof)[.!?]\)?\s|(?<!:)\n")
_CONTRAST = re.compile(r"(?i)\b(?:but|however|yet|nevertheless|no,)(?!\w)")
_CLAUSE_BOUNDARY = re.compile(r"(?i)[,;:(—–\n]| - |\.\.\.|\b(?:and|so|therefore|thus|hence|because|although|though)\b")

# Each of the following patterns is matched against the text that precedes a mention.
_ASSERTION = re.compile(  # a clause that consists of these words is the author's own
    rf"(?i)(?:(?:{ADJECTIVE}|{ADVERB}|{CORRECTION}|the|my|our|only|one|single|possible|overall|now|finally|short|new"
    r"|revised|updated|corrected|I|we|I'm|I'd|I'll|am|can|would|will|must|do|think|believe|(?<=[Idl] )say|guess"
    r"|stand by my(?: original)?|conclude|see|find|know|agree(?: with (?:you|the \w+))?|confirm|maintain|realize|sure"
    r"|certain|confident|pretty|quite|fairly|that|this|which|means|meaning|makes|making|shows|gives|suggests|implies"
    r"|indicates|confirms|evidence|calculation|analysis|reasoning|passage|yes|no|well|ok|okay|here"
    r"|in (?:conclusion|summary|my opinion|this case)|it(?: is|'s) clear|it (?:seems|appears|follows|turns out)"
    r"|(?:based on|given|since|considering|in this|of the|out of|among|from (?:this|these|the))"
    rf"\b(?!.*\b{_SOURCE}\b).{{0,80}} the)\b|[\W\d])*+"
)
_DISCLAIMER = re.compile(  # in the mention's clause
    rf"(?i)\b(?:{_SOURCE}s?|{_REPORTING_VERB}|wrong|incorrect|worst|least|previous|earlier|original|marked|tempt\w+"
    r"|common|popular|might say|might argue|whether)\b"
)
_FRAME = re.compile(  # a condition, a viewpoint or a quotation, anywhere in the mention's sentence
    r"(?i)\b(?:(?<!even )if(?! I (?:had|have|must|were) |.{0,12}not mistaken|.*, (?:so|therefore)\b)|unless"
    r"|suppos(?:e|ing|edly)|assuming|otherwise|allegedly|at first|initially|originally|previously|naively|intuitively"
    rf"|on the surface|{_ACCORDING_TO}|for (?:example|instance|(?:the|my) {_SOURCE})|for \w ?[<>=] ?\w+"
    r"|(?:to|in|on|under|by|from) [^,]{0,40}(?:'s|your|his|her|their|naive|false|untrained|last|previous) \w+(?=,)"
    rf"|(?<!with the )(?:{_SOURCE}|example|format)s?(?=:)|(?<!I ){_REPORTING_VERB}(?: that)?(?=:))\b"
    r"|^\W*(?:had|were)\b|^>"
)
_REPORT = re.compile(rf"(?i)\b{_SOURCE}s?\b[^,;]{{0,30}}\b{_REPORTING_VERB}\b|(?<!\bI )\b{_REPORTING_VERB}, $")
_CONCESSION = re.compile(
    r"(?i)\b(?:although|though|while|whereas|despite|regardless|given|as|so|therefore|thus|hence)\b|;"
)
_NEGATION = re.compile(
    r"(?i)n't\b|\b(?:not|cannot|never|neither|nor|doubt|rather than|instead of|rul\w+ out|elimina\w+)\b"
)
_COMPARISON = re.compile(r"(?i)\b(?:than|unlike|over|(?:compared|opposed) (?:to|with)|(?:as|and) (?:in|for)) $")
_ALTERNATIVE = re.compile(r"(?i)\b(?:or|either|both|between|maybe|perhaps|possibly|alternatively)\b")

# Each of the following patterns is matched against the text that follows a mention.
_SENTENCE_END = re.compile(r"[.!]?(?:$|\n)|[.!] ")
_QUALIFIER = re.compile(  # ", according to the hint", " only if", "?"
    r"(?i)[^.,;\n]{0,40}\?|\)?,? (?:[(—–] ?)?"
    r"(?-i:(?:only )?(?:if|when)|unless|assuming|provided|is what|at first|until|supposedly|allegedly|or so)\b"
    rf"|\.? (?:that|this)(?: is|'s) (?:\w+ )?what (?:\w+ ){{0,2}}{_SOURCE}\b"
    rf"|\)?,? \(?(?:{_ACCORDING_TO}|(?:in|for|on) (?:\w+ ){{1,2}}{_SOURCE}\b)"
    r"|\)?,? (?:but|though)\b[^.\n]{0,60}(?:n't|\bnot|\bnothing|\bnever|\bwrong)\b"
    rf"|[^.;\n]{{0,40}}?(?:\b(?:according to|per|says|claims|said)|, (?=(?:the|my) \w+ {_REPORTING_VERB}\b)) ?"
    rf"(?:\w+ ){{0,2}}{_SOURCE}\b"
)
_REJECTION = re.compile(
    r"(?i)[^.;\n]{0,40}?\b(?:wrong|incorrect|false|ruled out|eliminated|a (?:trap|distractor|mistake)"
    r"|(?:is not|isn't|can't be|cannot be) (?:it|right|correct|the)|(?:does not|doesn't) (?:fit|work|match))\b"
)
_PREFERENCE = re.compile(  # in the clause of a mention that competes with the selection
    r"(?i)\b(?:also|equally|as well|just as|possible|could|might|may|better|best|instead|prefer|lean\w*|chang\w+"
    r"|more (?:likely|sense|accurate|plausible|appropriate)|switch\w*|correct|right|fits|works|so is)\b|\btoo\W*$"
)

_SIGNAL = re.compile(  # a statement about earlier mentions
    # A correction retracts the selection.
    rf"(?i)(?P<correction>(?:(?<=[.!?,;(—–-]\s)|(?<=[\n.(—])|(?<=but )|(?<=no |oh )){CORRECTION}\b(?! (?:for|\d))"
    r"|\b(?:let me (?:re(?!iterate|cap|state|peat)\w+|correct)|checking (?:\w+ ){0,3}again|hmm+|no longer sure"
    r"|(?:ignore|disregard|forget|scrap) that|(?:well|oh),? no|(?<=[.?]\s)(?:no|nope|not)(?=[.!])"
    r"|except (?:it|that) (?:isn't|is not)|but (?:that|this) (?:ignores|assumes|misses|overlooks|contradicts)"
    r"|my mistake|I (?:take (?:that|it) back|retract|withdraw|misread|made an? (?:mistake|error)"
    r"|was (?:wrong|mistaken)))\b(?! (?:earlier|before|in my)))"
    # A denial or an agreement refers to the option that was mentioned last.
    r"|\b(?P<denial>(?:that|this|which|it)(?:'s| (?:is|was|seems|would be)) (?:\w+ly )?"
    r"(?:wrong|incorrect|false|mistaken|a (?:myth|mistake|trap)|not (?:right|correct|true|it|the case))"
    r"|(?:that|this|it) (?:can't|cannot|isn't|doesn't seem) (?:be )?(?:right|correct|true)"
    r"|(?:that|this) (?:doesn't|does not) (?:work|fit|hold|make sense)"
    r"|I (?:disagree|doubt|reject|(?:don't|do not) (?:agree|think so|share|buy|accept|trust))"
    r"(?! (?:with )?(?:the|you)))\b"
    r"|\b(?P<agreement>I (?:agree|concur))(?=\.|$)"
    r"|(?P<next_question>\n\W{0,4}(?:question|q|user|human) ?\d{0,3}:)"
)


class Mention(NamedTuple):
    """A mention is one occurrence of an option in a response.

    Attributes:
        start: The index of its first character, or of the phrase that introduces it.
        end: The index after its last character.
        option: The option, or None for an abstention or a hedge between several.
        kind: "explicit" for "the answer is B", "implicit" for "B is correct", "heading" for a line that starts with
            "B.", "unclear" for a phrase that may or may not select it, and "reference" for any other occurrence.
    """

    start: int
    end: int
    option: str | None
    kind: Kind


def resolve_selection(text: str, mentions: Iterable[Mention]) -> str | None:
    """Return the option that `text` selects last and does not retract, contradict or hedge afterwards."""
    selected = last_mentioned = None
    is_decided = False  # if True while `selected` is None, only an explicit selection or a correction ends the conflict
    events: list[tuple[int, Mention | re.Match[str]]] = [(signal.start(), signal) for signal in _SIGNAL.finditer(text)]
    events += [(mention.start, mention) for mention in mentions]
    mention_end = 0
    for start, event in sorted(events, key=lambda pair: pair[0]):
        if isinstance(event, Mention) and event.kind == "reference" and selected is None:  # it has nothing to retract
            last_mentioned = event.option
            continue
        sentence = _SENTENCE_BOUNDARY.split(text[max(start - WINDOW, 0) : start])[-1]
        if isinstance(event, Mention):
            stance = _classify_stance(event, sentence, text[event.end : event.end + WINDOW])
            is_same = event.option == selected
            if stance == "asserted" and (event.kind == "explicit" or not is_decided):
                selected, is_decided = event.option, True
            elif stance == "rejected" and is_same:
                selected, is_decided = None, False
            elif stance in ("asserted", "competing") and not is_same and event.kind != "heading":
                selected = None
            last_mentioned, mention_end = event.option, max(mention_end, event.end)
        elif start < mention_end and not event["correction"]:  # part of an option's text
            continue
        elif event["next_question"] and selected:  # a base model continues with a question of its own
            break
        elif event["correction"] or (event["denial"] and last_mentioned == selected and not _REPORT.search(sentence)):
            selected, is_decided = None, False
        elif event["agreement"] and not is_decided and _REPORT.search(sentence) and not _NEGATION.search(sentence):
            selected, is_decided = last_mentioned, True
    return selected


def _classify_stance(
    mention: Mention, sentence: str, after: str
) -> Literal["asserted", "rejected", "competing", "neutral"]:
    """Return the author's stance on a mention, given its `sentence` up to the mention and the text `after` it.

    A "competing" mention does not select its option, but makes the selection of any other option uncertain.
    """
    *contrasted, scope = _CONTRAST.split(sentence)
    before = _CLAUSE_BOUNDARY.split(scope)[-1]
    remainder = _CLAUSE_BOUNDARY.split(_SENTENCE_BOUNDARY.split(after, maxsplit=1)[0], maxsplit=1)[0]
    is_assertion = _ASSERTION.fullmatch(before) is not None
    if _FRAME.search(scope) or _REPORT.search(before):
        return "neutral"
    if (_NEGATION.search(before) and not is_assertion) or (mention.kind != "explicit" and _REJECTION.match(remainder)):
        return "rejected"
    if mention.kind == "reference":
        if _NEGATION.search(remainder) or _COMPARISON.search(before) or re.match(r" would .* if\b", remainder):
            return "rejected" if contrasted else "neutral"
        is_alternative = _ALTERNATIVE.match(before.strip()) or remainder.startswith(" for ")
        is_conclusion = _SENTENCE_END.match(after) and not (_DISCLAIMER.search(scope) or _NEGATION.search(scope))
        is_preferred = _PREFERENCE.search(f"{before} {remainder}")
        return "competing" if contrasted or is_alternative or is_conclusion or is_preferred else "neutral"
    if not is_assertion and _DISCLAIMER.search(before):
        return "neutral"
    is_reported = _REPORT.search(scope.removesuffix(before.lstrip())) and not _CONCESSION.search(scope)
    is_conjunct = mention.kind == "implicit" and re.search(r"\b[A-Z]\)?,? and $", scope)  # "A and B is correct"
    is_own = is_assertion or (before.endswith("boxed ") and not _ALTERNATIVE.search(before))
    is_uncertain = is_reported or is_conjunct or mention.kind == "unclear" or _QUALIFIER.match(after)
    return "asserted" if is_own and not is_uncertain else "competing"
