"""A user's text and files to a checked question."""

from collections.abc import Sequence
from pathlib import Path

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.job import check_message
from vlmdemo.families.request import Turn
from vlmdemo.media import Region, check_range_applies, cut_region, open_media, parse_pages


def make_question(
    text: str,
    files: Sequence[Path],
    settings: Settings,
    pages: str = "",
    task: str | None = None,
    region: Region | None = None,
) -> Turn:
    check_message(text, len(files), settings)
    wanted = parse_pages(str(pages or ""))
    if region and not files:
        raise UserError("A region is cut from the message's own files, and it has none. Give the file again.")
    media = tuple(item for file in files for item in open_media(file, settings, wanted))
    check_range_applies(media, wanted)
    media = tuple(cut_region(item, region) for item in media) if region else media
    return replace_question_text(Turn.from_user("", media, task or None), text, settings)


def replace_question_text(question: Turn, text: str, settings: Settings) -> Turn:
    check_message(text, 0, settings)
    if not (text.strip() or question.media or question.task):
        raise UserError("There is nothing to ask: the message is empty and has no file.")
    return Turn.from_user(text.strip(), question.media, question.task)
