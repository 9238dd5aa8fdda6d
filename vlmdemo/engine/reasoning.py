"""Divide what a model wrote into its reasoning and its text, and take out the markers around its final answer.

A tag counts only where a model would write it as markup. Anywhere else it is text, as in an answer about such tags.
"""

import re
from typing import NamedTuple

# The usual tags. A prompt that opens the reasoning does so with these, and a server's reasoning is put between them.
OPEN_REASONING = "<think>"
CLOSE_REASONING = "</think>"

# Each opening tag with its closing tag.
REASONING_TAGS = {
    OPEN_REASONING: CLOSE_REASONING,  # Qwen, GLM, InternVL and most others
    "◁think▷": "◁/think▷",  # Kimi-VL
    "[THINK]": "[/THINK]",  # Mistral
    "<seed:think>": "</seed:think>",  # Seed
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<unused94>thought": "<unused95>",  # MedGemma
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "<|begin_of_thought|>": "<|end_of_thought|>",  # Models that were tuned on OpenThoughts
    # Fine-tunes and system prompts use these.
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
}

# GLM-4.1V puts all that follows its reasoning between these.
OPEN_ANSWER = "<answer>"
CLOSE_ANSWER = "</answer>"
# GLM puts its final answer between these, often in the middle of a sentence.
OPEN_FINAL = "<|begin_of_box|>"
CLOSE_FINAL = "<|end_of_box|>"

_ANY_TAG = re.compile("|".join(re.escape(tag) for pair in REASONING_TAGS.items() for tag in pair))
# What precedes a tag that a sentence is about: a quote, a bracket, or a space that follows no full stop.
_BEFORE_MENTION = re.compile(r"""(?:[`'"“\u2018(\[]|[^\s.!?。] )\Z""")
# What follows such a tag: a quote, punctuation, or more of the sentence.
_AFTER_MENTION = re.compile(r"""[`'"”’)\].,;:](?!``)| [a-z]""")
_BETWEEN_MENTIONED_MARKERS = ("", "and", "...", "…")
_JSON_STARTS = ("{", "[", '"')
_CODE_FENCE = "```"


class Reply(NamedTuple):
    """The parts of what a model wrote."""

    reasoning: str
    text: str
    final_answer: str = ""  # The part of `text` that the model marked as such.
    lone_tag: str = ""  # The closing tag, if nothing but that showed where the reasoning was.
    text_start: int = 0  # The index in what was written at which the reasoning and its tag have ended.


def find_opening_tag(written: str) -> str | None:
    """Return the tag with which a text begins its reasoning, if it does."""
    return next((tag for tag in REASONING_TAGS if written.startswith(tag)), None)


def split_reply(written: str, is_opened_by_prompt: bool, is_complete: bool, may_wrap_answer: bool) -> Reply:
    """Return the parts of what a model wrote. `is_complete` says that the model itself ended it.

    `may_wrap_answer` says that `<answer>` after the reasoning may be the model's own markup, and not asked for.
    """
    reply = _split_at_tags(written, is_opened_by_prompt, is_complete)
    text = reply.text.strip()
    if may_wrap_answer and reply.text_start and text.startswith(OPEN_ANSWER):
        text = text.removeprefix(OPEN_ANSWER).removesuffix(CLOSE_ANSWER).strip()
    text, final_answer = remove_final_markers(text, is_complete)
    return reply._replace(reasoning=reply.reasoning.strip(), text=text, final_answer=final_answer)


def remove_final_markers(text: str, is_complete: bool = True) -> tuple[str, str]:
    """Return the text without the markers around a final answer, and the last part that they marked or else ""."""
    if text.startswith(("{", '["', "[{")):  # In JSON, they are part of a value.
        return text, ""
    first_piece, *pieces = text.split(OPEN_FINAL)
    kept = [first_piece]
    final_answer = ""
    for number, piece in enumerate(pieces, start=1):
        marked, closing_marker, rest = piece.partition(CLOSE_FINAL)
        is_quoted = kept[-1].endswith("`") or marked.strip() in _BETWEEN_MENTIONED_MARKERS
        is_cut_short = number == len(pieces) and not is_complete
        if closing_marker and not is_quoted:
            final_answer = marked.strip()
            kept.append(marked + rest)
        elif is_cut_short and not closing_marker:
            kept.append(piece)
        else:
            kept.append(OPEN_FINAL + piece)
    return "".join(kept).strip(), final_answer


def _split_at_tags(written: str, is_opened_by_prompt: bool, is_complete: bool) -> Reply:
    all_text = Reply(reasoning="", text=written)
    opening_tag = find_opening_tag(written.lstrip())
    if not (opening_tag or is_opened_by_prompt):
        return _split_at_lone_tag(written, is_complete) or all_text

    reasoning, closing_tag, text = written.partition(REASONING_TAGS[opening_tag or OPEN_REASONING])
    # A complete answer with no closing tag had no reasoning: a server withheld it, or a sign says "[THINK]".
    if is_complete and not closing_tag and opening_tag != OPEN_REASONING:
        return all_text
    return Reply(reasoning.lstrip().removeprefix(opening_tag or ""), text, text_start=len(written) - len(text))


def _split_at_lone_tag(written: str, is_complete: bool) -> Reply | None:
    """Split at a closing tag whose opening tag was in a prompt that we have not seen. Return None if there is none."""
    match = _ANY_TAG.search(written)
    if match is None or match[0] in REASONING_TAGS:
        return None
    before = written[: match.start()]
    after = written[match.end() :]
    is_mentioned = _BEFORE_MENTION.search(before[-2:]) or _AFTER_MENTION.match(after)
    is_in_code = before.count(_CODE_FENCE) % 2 == 1
    is_in_json = before.lstrip().startswith(_JSON_STARTS) and not before.endswith("\n")  # No string has a line break.
    ends_answer = is_complete and not after.strip()
    if is_mentioned or is_in_code or is_in_json or ends_answer:
        return None
    return Reply(reasoning=before, text=after, lone_tag=match[0], text_start=match.end())
