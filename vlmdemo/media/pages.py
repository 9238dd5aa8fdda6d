"""Parse, format and apply a page range, such as `1-3,7`, which says which pages of a document are wanted.

Commas divide a range into *runs* of consecutive pages. An *open* run, such as `5-`, goes on to the document's end.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.media.items import Media

Pages = tuple[range, ...] | None  # The runs of page numbers, from 1. None means all pages.

_OPEN_END = 10**9  # It stands for the last page of an open run. No number that `_RUN` matches is as large.
_RUN = re.compile(r"\s*+(?P<first>\d{1,8})\s*+(?:(?P<dash>[-–])\s*+(?P<last>\d{0,8})\s*+)?", re.ASCII)


class TooManyPages(UserError):
    """A document has more pages than the limit, which a narrower page range would fix."""


class _Document(NamedTuple):
    path: Path
    page_count: int


def parse_pages(text: str) -> Pages:
    """Parse a range such as `2`, `1-3,7` or `5-`. An empty text and `all` mean all pages."""
    if text.strip().lower() in ("", "all"):
        return None
    runs = []
    for part in text.split(","):
        run = _parse_run(part)
        if run is None:
            raise UserError(f"The pages are {text!r}; they must be numbers from 1, such as 2 or 1-3,7.")
        runs.append(run)
    return tuple(runs)


def _parse_run(text: str) -> range | None:
    """Return the pages of one run, or None if it is not valid."""
    match = _RUN.fullmatch(text)
    if not match:
        return None
    first = int(match["first"])
    if match["last"]:
        last = int(match["last"])
    elif match["dash"]:
        last = _OPEN_END
    else:
        last = first
    if not 1 <= first <= last:
        return None
    return range(first, last + 1)


def format_pages(numbers: Iterable[int]) -> str:
    """Return these page numbers as a range that `parse_pages` reads."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def find_shared_page_range(media: Sequence[Media]) -> str | None:
    """Return the one range that chooses just these pages from each of their documents, or None if there is none.

    An exported command has only one `--pages` for all its files. The range is empty if every document is
    there in full.
    """
    pages_by_document: dict[_Document, set[int]] = {}
    for item in media:
        if item.page_count:
            document = _Document(item.path, item.page_count)
            pages_by_document.setdefault(document, set()).add(item.page or 1)
    if all(len(pages) == document.page_count for document, pages in pages_by_document.items()):
        return ""
    first_pages, *other_pages = pages_by_document.values()
    if all(pages == first_pages for pages in other_pages):
        return format_pages(first_pages)
    return _find_shared_open_range(pages_by_document)


def _find_shared_open_range(pages_by_document: dict[_Document, set[int]]) -> str | None:
    """Return a range that ends with an open run, such as `2-` for pages 2-3 of three and 2-5 of five, or None."""
    # The open run can only be the last run of the document that has the highest page number.
    furthest_pages = max(pages_by_document.values(), key=max)
    open_start = max(furthest_pages)
    while open_start - 1 in furthest_pages:
        open_start -= 1
    earlier_pages = {page for page in furthest_pages if page < open_start}
    for document, pages in pages_by_document.items():
        open_pages = set(range(open_start, document.page_count + 1))
        if not open_pages or pages != earlier_pages | open_pages:
            return None
    if earlier_pages:
        return f"{format_pages(earlier_pages)},{open_start}-"
    return f"{open_start}-"


def check_range_applies(media: Sequence[Media], pages: Pages) -> None:
    """Refuse a range that names a page after the first, unless at least one of the files is a document.

    Beside a document, the range applies to that alone, and a photo is sent whole.
    """
    has_document = any(item.page_count for item in media)
    if not media or has_document:
        return
    missing_page = _find_first_missing_page(pages, page_count=1)
    if missing_page:
        raise UserError(
            f"{media[0].path.name} has no page {missing_page}; it is no document. Leave the page range out."
        )


def select_pages(path: Path, page_count: int, pages: Pages, max_pages: int) -> Sequence[int | None]:
    """Return the numbers of the wanted pages of a document in order, or refuse a range that names a page it lacks.

    The page of a one-page document has no number, so that it is named and stored as a picture is.
    """
    missing_page = _find_first_missing_page(pages, page_count)
    if missing_page:
        raise UserError(
            f"{path.name} has no page {missing_page}; it has {plural(page_count, 'page')}. Change the page range."
        )
    if page_count == 1:
        return [None]

    runs = pages or [range(1, page_count + 1)]
    numbers: list[int] = []
    for run in sorted(runs, key=lambda run: run.start):
        first_new = max(run.start, numbers[-1] + 1) if numbers else run.start  # Runs may overlap.
        numbers += range(first_new, min(run.stop, page_count + 1))
    if not numbers:
        raise UserError(f"{path.name} has no pages. Export it again.")
    if len(numbers) > max_pages:
        raise TooManyPages(
            f"{path.name} has {len(numbers):,} pages{' in the range' if pages else ''}; the limit is {max_pages}. "
            "Give a page range, such as 1-10, or raise VLMDEMO_MAX_PAGES."
        )
    return numbers


def _find_first_missing_page(pages: Pages, page_count: int) -> int | None:
    """Return the first page that the range names and the document lacks. An open run names only its start."""
    missing_pages = []
    for run in pages or ():
        last_named = run.start if run[-1] == _OPEN_END else run[-1]
        if last_named > page_count:
            missing_pages.append(max(run.start, page_count + 1))
    return min(missing_pages, default=None)
