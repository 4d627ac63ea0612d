"""Separate a reasoning model's thinking from its answer, by the markers that chat templates use."""

import re

_NAME = r"(?:\w{1,12}:)?(?:think(?:ing)?|thoughts?|reason(?:ing)?)"  # "think", "seed:think"
_HEADER = r"(?:<\|end\|>)?(?:<\|start\|>)?(?:assistant)?<\|channel\|>"  # of a message in the harmony format
_MARKER = re.compile(
    rf"""
    (?P<closing>
        [<◁]\|?(?:/{_NAME}|end_(?:of_)?{_NAME}|{_NAME}_end)\|?[>▷] | (?-i:\[/THINK\]) | <channel\|>
      | {_HEADER}final(?:[^\n]{{0,40}}?<\|message\|>)?
      | assistantfinal  # the same header, decoded without its special tokens
      | <\|inner_suffix\|> | <\|content\|> | \[BEGIN\ FINAL\ RESPONSE\]
    )
    | [<◁]\|?(?:(?:start|begin)_(?:of_)?)?{_NAME}(?:_start|_begin)?\|?[>▷] | (?-i:\[THINK\]) | <\|channel>(?:thought)?
    | {_HEADER}(?:[^\n]{{0,80}}?<\|message\|>)? | ^analysis<\|message\|> | <\|inner_prefix\|>
    """,
    re.IGNORECASE | re.VERBOSE,
)
_DELIMITER = re.compile(r"(?i)<\|(?:end|return|\w{0,12}(?:message|solution|response)\w{0,12})\|>|</?response>")


def split_thinking(text: str) -> tuple[str, str]:
    """Separate a reasoning model's thinking from its final answer.

    The markers are tags such as `<think>`, `<reasoning>`, `[THINK]` and `<|START_THINKING|>`, and the channel headers
    of gpt-oss and Gemma.

    Args:
        text: The response. It may lack the opening marker, which is often in the prompt, or the closing marker.

    Returns:
        The thinking and the answer, without markers. Either may be empty.

    Example:
        >>> kit.scorers.split_thinking("<think>Ice floats.</think> Yes")
        ('Ice floats.', 'Yes')
    """
    segments: list[str] = []
    answer_index = None  # of the last non-empty segment outside the markers
    start, is_thinking = 0, False
    for marker in [*_MARKER.finditer(text), None]:
        if segment := _DELIMITER.sub("", text[start : marker.start() if marker else None]):
            if segment.strip() and not is_thinking and not (marker and marker["closing"]):
                answer_index = len(segments)
            segments.append(segment)
        if marker:
            start, is_thinking = marker.end(), not marker["closing"]
    answer = "" if answer_index is None else segments.pop(answer_index)
    return "\n".join(segments).strip(), answer.strip()
