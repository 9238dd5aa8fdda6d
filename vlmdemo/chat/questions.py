"""Turn a user's text and files into a question that has passed the checks on a message."""

from collections.abc import Sequence
from pathlib import Path

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.job import check_message
from vlmdemo.families.request import Turn
from vlmdemo.media import Media, Region, check_range_applies, cut_region, open_media, parse_pages


def make_question(
    text: str,
    files: Sequence[Path],
    settings: Settings,
    pages: str = "",
    task: str | None = None,
    region: Region | None = None,
) -> Turn:
    """Open the files, and return a user's turn that holds them and the text.

    `pages` is a page range as the user typed it, such as "1-3". With a `region`, only that part of each file is sent.
    """
    check_message(text, len(files), settings)
    wanted_pages = parse_pages(str(pages or ""))  # A caller of the Python API may pass a number or None.
    if region and not files:
        raise UserError("A region is cut from the message's own files, and it has none. Give the file again.")
    inputs: list[Media] = []
    for file in files:
        inputs += open_media(file, settings, wanted_pages)
    check_range_applies(inputs, wanted_pages)
    if region:
        inputs = [cut_region(media, region) for media in inputs]
    return _make_user_turn(text, tuple(inputs), task or None)


def replace_question_text(question: Turn, text: str, settings: Settings) -> Turn:
    """Return a question with the same files and task, and this text. Raise UserError if that asks nothing."""
    check_message(text, 0, settings)  # Count no files, since the question's files have been checked already.
    return _make_user_turn(text, question.media, question.task)


def _make_user_turn(text: str, media: Sequence[Media], task: str | None) -> Turn:
    text = text.strip()
    if not (text or media or task):
        raise UserError("There is nothing to ask: the message is empty and has no file.")
    return Turn.from_user(text, media, task)
