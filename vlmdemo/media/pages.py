"""Which pages of a document are wanted."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.media.items import Media

Pages = tuple[range, ...] | None  # None: all

_NO_END = 10**9
_SPAN = re.compile(r"\s*+(\d{1,8})\s*+(?:([-–])\s*+(\d{0,8})\s*+)?", re.ASCII)


class TooManyPages(UserError):
    """A page range would mend it."""


def parse_pages(text: str) -> Pages:
    """From `2`, `1-3,7` or `5-`."""
    if text.strip().lower() in ("", "all"):
        return None
    spans = []
    for part in text.split(","):
        found = _SPAN.fullmatch(part)
        first, last = (int(found[1]), int(found[3] or _NO_END) if found[2] else int(found[1])) if found else (0, 0)
        if not 0 < first <= last:
            raise UserError(f"The pages are {text!r}; they must be numbers from 1, such as 2 or 1-3,7.")
        spans.append(range(first, last + 1))
    return tuple(spans)


def show_pages(numbers: Iterable[int]) -> str:
    """As `parse_pages` reads them."""
    runs = ([page for _, page in run] for _, run in groupby(enumerate(sorted(set(numbers))), lambda at: at[1] - at[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def find_shared_page_range(media: Sequence[Media]) -> str | None:
    """Return the one range that chooses just these pages from each of their documents, or None if there is none."""
    chosen: dict[tuple[Path, int], set[int]] = {}
    for item in media:
        if item.page_count:
            chosen.setdefault((item.path, item.page_count), set()).add(item.page or 1)
    if all(len(pages) == count for (_, count), pages in chosen.items()):
        return ""
    longest = max(chosen.values(), key=max)
    if all(pages == longest for pages in chosen.values()):
        return show_pages(longest)
    # Documents of different lengths may share a range that has no end.
    open_from = max(longest)
    while open_from - 1 in longest:
        open_from -= 1
    before = {page for page in longest if page < open_from}
    for (_, count), pages in chosen.items():
        if count < open_from or pages != before | set(range(open_from, count + 1)):
            return None
    return f"{show_pages(before)},{open_from}-".lstrip(",")


def check_range_applies(media: Sequence[Media], pages: Pages) -> None:
    """Refuse a range that names a later page when no file has pages. Beside a document, a photo is sent whole."""
    if media and not any(item.page_count for item in media) and (missing := _first_missing(pages, 1)):
        raise UserError(f"{media[0].path.name} has no page {missing}; it is no document. Leave the page range out.")


def _first_missing(pages: Pages, count: int) -> int | None:
    """Return the first page of the range that a document of `count` pages lacks. An open span names only its start."""
    missing = []
    for span in pages or ():
        last_named = span.start if span[-1] == _NO_END else span[-1]
        if last_named > count:
            missing.append(max(span.start, count + 1))
    return min(missing, default=None)


def page_numbers(path: Path, count: int, pages: Pages, max_pages: int) -> Sequence[int | None]:
    """Return the wanted pages of a document in order, or refuse a range that names a page which it lacks.

    The page of a one-page document has no number, so that it is named and stored as a picture is.
    """
    if missing := _first_missing(pages, count):
        raise UserError(f"{path.name} has no page {missing}; it has {plural(count, 'page')}. Change the page range.")
    if count == 1:
        return [None]
    wanted: list[int] = []
    for span in sorted(pages or [range(1, count + 1)], key=lambda span: span.start):
        first_new = max(span.start, wanted[-1] + 1) if wanted else span.start
        wanted += range(first_new, min(span.stop, count + 1))
    if not wanted:
        raise UserError(f"{path.name} has no pages. Export it again.")
    if len(wanted) > max_pages:
        raise TooManyPages(
            f"{path.name} has {len(wanted):,} pages{' in the range' if pages else ''}; the limit is {max_pages}. "
            "Give a page range, such as 1-10, or raise VLMDEMO_MAX_PAGES."
        )
    return wanted
