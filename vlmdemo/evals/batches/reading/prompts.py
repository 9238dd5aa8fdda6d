"""Reads prompts: the turns of a conversation, and the places that a text marks for its files.

Each error's message lacks a subject, as those of `cell_values` do.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.reading.cell_values import parse_container, parse_text

# Data sets mark a file's place with <image>, <video>, <image 1>, <image_1> or <|image_1|>. The group is the number.
_PLACEHOLDER = re.compile(r"<\|?(?:image|video)(?:[ _]?(\d\d?))?\|?>")
# MMMU uses a numbered placeholder as a word: as the subject of a sentence, or within one.
_PLACEHOLDER_AS_SUBJECT = re.compile(r"^<image \d>(?= [a-z])", re.MULTILINE)
_PLACEHOLDER_IN_SENTENCE = re.compile(r"(?<=[\w,] )<image \d>(?=[.,?:]| [a-z])")
# Qwen-VL's fine-tuning files name each file in its place. The group is its path.
_IMG_TAG = re.compile(r"<img>([^<>\n]++)</img>")

_USER_SPEAKERS = ("user", "human")
_MODEL_SPEAKERS = ("assistant", "gpt", "model", "bot", "chatgpt")
_SYSTEM_SPEAKERS = ("system", "developer")
_FILE_KEYS = ("image_url", "image", "video_url", "video", "url", "path")  # Where a part of a message has its file.
_MALFORMED_TURNS = 'must be a list of turns, each with a "value" or a "content"'


class Exchange(NamedTuple):
    prompt: str
    expected: tuple[str, ...]
    files: list[Any]  # The cells of the files that the conversation has shown up to this prompt.


class Conversation(NamedTuple):
    exchanges: list[Exchange]
    has_system_turn: bool


def place_files(text: str, is_filled: Sequence[bool]) -> str:
    """Return a text with its placeholders as `Question` has them. `is_filled` has an item for each of a row's files.

    Blank files get no number. A single file needs no placeholder, since it comes before the text.
    """
    if sum(is_filled) <= 1:
        text = _PLACEHOLDER_AS_SUBJECT.sub("The image", text)
        text = _PLACEHOLDER_IN_SENTENCE.sub("the image", text)
        return " ".join(part.strip() for part in _PLACEHOLDER.split(text)[::2]).strip()
    unnumbered = itertools.count(1)

    def renumber(placeholder: re.Match[str]) -> str:
        number = sum(is_filled[: int(placeholder[1])]) if placeholder[1] else next(unnumbered)
        return f"<image {number}>"

    return _PLACEHOLDER.sub(renumber, text)


def add_answer_form(prompt: str, unit: str, decimal_places: str) -> str:
    """Return a prompt that also asks for the unit and the decimal places in which its right answer is written."""
    lines = [prompt]
    if unit:
        lines.append(f"Give the answer in this unit: {unit}")
    if count := re.fullmatch(r"(\d\d?)(?:\.0)?", decimal_places):
        lines.append(f"Round the answer to {plural(int(count[1]), 'decimal place')}.")
    return "\n".join(lines)


def find_missing_file(text: str, is_filled: Sequence[bool]) -> str | None:
    """Return the first placeholder in a text whose file the row does not have."""
    for placeholder in _PLACEHOLDER.finditer(text):
        index = int(placeholder[1] or 0) - 1
        if index >= 0 and not any(is_filled[index : index + 1]):
            return placeholder[0]
    return None


def parse_conversation(cell: Any, row_files: Sequence[Any]) -> Conversation:
    """Return each prompt of a conversation with its right answer, from LLaVA's, ShareGPT's or OpenAI's layout."""
    turns = list(_read_turns(cell))
    own_files = [file for turn in turns for file in turn.files]
    files = own_files or list(row_files)
    placeholder_count = sum(len(_PLACEHOLDER.findall(turn.text)) for turn in turns if turn.speaker in _USER_SPEAKERS)

    exchanges: list[Exchange] = []
    shown_count = 0
    spoken = [turn for turn in turns if turn.speaker in (*_USER_SPEAKERS, *_MODEL_SPEAKERS)]
    for is_user, group in itertools.groupby(spoken, key=lambda turn: turn.speaker in _USER_SPEAKERS):
        text = "\n".join(turn.text for turn in group).strip()
        if is_user:
            first_number = shown_count + 1
            shown_count += len(_PLACEHOLDER.findall(text))
            shown = files[:shown_count] if shown_count and placeholder_count == len(files) else files
            exchanges.append(Exchange(_number_placeholders(text, first_number, len(shown)), (), shown))
        elif exchanges and text:
            exchanges[-1] = exchanges[-1]._replace(expected=(text,))
    if not exchanges:
        raise UserError("has no turn by a user or a human")
    return Conversation(exchanges, has_system_turn=any(turn.speaker in _SYSTEM_SPEAKERS for turn in turns))


class _Turn(NamedTuple):
    speaker: str
    text: str  # It has a placeholder for each part that is a file.
    files: list[Any]


def _read_turns(cell: Any) -> Iterator[_Turn]:
    turns = parse_container(cell)
    if isinstance(turns, dict):  # This is how Donut's ground truth holds questions.
        turns = turns.get("gt_parses")
    if not isinstance(turns, list):
        raise UserError(_MALFORMED_TURNS)
    for index, turn in enumerate(turns):
        if not isinstance(turn, dict) or not turn.keys() & {"value", "content", "role", "user", "question"}:
            raise UserError(_MALFORMED_TURNS)
        if turn.keys() & {"user", "question"}:  # The prompt and its answer share one object.
            yield _read_turn("user", turn.get("user", turn.get("question")))
            yield _read_turn("assistant", turn.get("assistant", turn.get("answer")))
        else:
            speaker = turn.get("from") or turn.get("role") or ("assistant" if index % 2 else "user")
            yield _read_turn(str(speaker).lower(), turn.get("value", turn.get("content")))


def _read_turn(speaker: str, content: Any) -> _Turn:
    """Return a turn whose content is a text or a list of parts."""
    texts, files = [], []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            text = parse_text(part)
            files += _IMG_TAG.findall(text)
            texts.append(_IMG_TAG.sub("<image>", text))
            continue
        file = next((part[key] for key in _FILE_KEYS if part.get(key)), None)
        if file:
            files.append(file)
        is_file = file or str(part.get("type")).endswith(("image", "video"))
        texts.append("<image>" if is_file else parse_text(part.get("text")))
    return _Turn(speaker, "\n".join(texts), files)


def _number_placeholders(text: str, first_number: int, file_count: int) -> str:
    if file_count <= 1:
        return _PLACEHOLDER.sub("", text).strip()
    numbers = itertools.count(first_number)
    return _PLACEHOLDER.sub(lambda placeholder: f"<image {placeholder[1] or next(numbers)}>", text)
