"""Which pages of a document are wanted."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from vlmdemo.errors import UserError

Pages = tuple[range, ...] | None  # None: all

_NO_END = 10**9


class TooManyPages(UserError):
    """A page range would mend it."""


def parse_pages(text: str) -> Pages:
    """From `2`, `1-3,7` or `5-`."""
    if text.strip().lower() in ("", "all"):
        return None
    spans = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,8})\s*(?:([-–])\s*(\d{0,8})\s*)?", part, re.ASCII)
        first, last = (int(found[1]), int(found[3] or _NO_END) if found[2] else int(found[1])) if found else (0, 0)
        if not 0 < first <= last:
            raise UserError(f"The pages are {text!r}; they must be numbers from 1, such as 2 or 1-3,7.")
        spans.append(range(first, last + 1))
    return tuple(spans)


def show_pages(numbers: Iterable[int]) -> str:
    """As `parse_pages` reads them."""
    runs = ([page for _, page in run] for _, run in groupby(enumerate(sorted(set(numbers))), lambda at: at[1] - at[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def page_numbers(path: Path, count: int, pages: Pages, max_pages: int) -> Sequence[int | None]:
    """A document of one page is like any picture: it has no number, and no range applies to it."""
    if count == 1:
        return [None]
    every = range(1, count + 1)
    wanted = (
        every if pages is None else sorted({page for span in pages for page in every[span.start - 1 : span.stop - 1]})
    )
    if not wanted:
        raise UserError(f"{path.name} has {count} pages, and none of them is in the page range. Change the range.")
    if len(wanted) > max_pages:
        raise TooManyPages(
            f"{path.name} has {len(wanted):,} pages{' in the range' if pages else ''}; the limit is {max_pages}. "
            "Give a page range, such as 1-10, or raise VLMDEMO_MAX_PAGES."
        )
    return wanted
