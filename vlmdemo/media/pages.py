"""Which pages of a document are wanted."""

import re
from collections.abc import Sequence
from pathlib import Path

from vlmdemo.errors import UserError

Pages = tuple[range, ...] | None  # None: all

_NO_END = 10**9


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


def page_numbers(path: Path, count: int, pages: Pages, max_pages: int) -> Sequence[int | None]:
    """A document of one page is like any picture: it has no number, and no range applies to it."""
    if count == 1:
        return [None]
    wanted = [page for page in range(1, count + 1) if pages is None or any(page in span for span in pages)]
    if not wanted:
        raise UserError(f"{path.name} has {count} pages, and none of them is in the page range. Change the range.")
    if len(wanted) > max_pages:
        raise UserError(
            f"{path.name} has {len(wanted)} pages{' in the range' * bool(pages)}; the limit is {max_pages}. "
            "Choose fewer pages, or raise VLMDEMO_MAX_PAGES."
        )
    return wanted
