"""Say in sentences what a transcription lost or invented as a whole: a table, a column, a row or a passage."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vlmdemo.evals.documents.alignment import Side
from vlmdemo.evals.documents.references import Reference
from vlmdemo.evals.documents.tables import Cell, Column, find_tables
from vlmdemo.evals.documents.words import Word, has_letters, quote_words

_NUMBER_WEIGHT = 10  # A number matters as much as this many words.
_MIN_LOST_SHARE = 0.7  # Some of a lost column's values may stand elsewhere in the answer by chance.
_MIN_PROSE_SHARE = 0.7  # In prose, at least this share of the cells begins with a small letter.
_MIN_CELLS = 2
_MAX_HEADER_CELLS = 3
_MIN_PASSAGE_WORDS = 8
_MAX_PASSAGE_GAP = 2  # A passage goes on across this many words that were paired in a run.
_QUOTED_WORDS = 6
_MAX_QUOTED_CHARS = 60
_MAX_LOOP_VARIETY = 0.25  # A passage with no more than this share of different words is a loop.


class Finding(NamedTuple):
    weight: int
    sentence: str
    positions: frozenset[int]  # Those of the words that it is about.


def find_table_losses(reference: Reference, lost: set[int]) -> list[Finding]:
    """Return findings for lost tables, columns and rows. `lost` has the positions of the lost words."""
    return [finding for table in find_tables(reference) for finding in _check_table(table, reference, lost)]


def _check_table(columns: list[Column], reference: Reference, lost: set[int]) -> list[Finding]:
    all_cells = sorted((cell for column in columns for cell in column), key=lambda cell: cell.positions)
    if reference.document is None and _is_prose(all_cells):
        return []
    if _are_lost(all_cells, lost):
        opening = _shorten(" ".join(dict.fromkeys(cell.text for cell in all_cells[:_QUOTED_WORDS])))
        return [_describe_cells(f'Most or all of a table was lost, from "{opening}"', all_cells, reference, lost)]

    cells_by_row = defaultdict(list)
    for column in columns:
        for cell in column:
            cells_by_row[cell.row].append(cell)
    rows = {row: cells for row, cells in sorted(cells_by_row.items()) if len(cells) >= _MIN_CELLS}
    lost_rows = {row: cells for row, cells in rows.items() if _are_lost(cells, lost)}

    findings = []
    for column in columns:
        header = _find_header(column)
        body = [cell for cell in column[len(header) :] if cell.row in rows and cell.row not in lost_rows]
        if len(body) >= _MIN_CELLS and _are_lost(body, lost):
            name = " ".join(dict.fromkeys(cell.text for cell in header))
            subject = f'its column "{_shorten(name)}"' if name else f'the column that begins "{_shorten(body[0].text)}"'
            findings.append(_describe_cells(f"A table lost {subject}", body, reference, lost))
    if lost_rows:
        first_row = next(iter(lost_rows.values()))
        name = _shorten(" ".join(cell.text for cell in sorted(first_row, key=lambda cell: cell.positions)))
        subject = f'its row "{name}"' if len(lost_rows) == 1 else f'{len(lost_rows)} rows, the first being "{name}"'
        cells = [cell for row in lost_rows.values() for cell in row]
        findings.append(_describe_cells(f"A table lost {subject}", cells, reference, lost))
    return findings


def _is_prose(cells: list[Cell]) -> bool:
    """Return whether these are pieces of justified lines, whose wide spaces can line up like a table's columns."""
    return sum(cell.text[:1].islower() for cell in cells) >= _MIN_PROSE_SHARE * len(cells)


def _are_lost(cells: list[Cell], lost: set[int]) -> bool:
    positions = [position for cell in cells for position in cell.positions]
    return len(lost.intersection(positions)) >= _MIN_LOST_SHARE * len(positions)


def _find_header(column: Column) -> list[Cell]:
    """Return the cells above a column's first number, where a unit in brackets is no number, or else its first cell."""
    for index, cell in enumerate(column[: _MAX_HEADER_CELLS + 1]):
        is_unit = index > 0 and cell.text.startswith("(")
        if not has_letters(cell.text) and not is_unit:
            return column[: max(index, 1)] if index or cell.text.isdigit() else []
    return column[:1]


def _describe_cells(opening: str, cells: list[Cell], reference: Reference, lost: set[int]) -> Finding:
    positions = frozenset(position for cell in cells for position in cell.positions) & lost
    words = [reference.words[position] for position in positions]
    number_count = sum(word.is_number for word in words)
    amount = _count(number_count, "number") if number_count else _count(len(words), "word")
    return Finding(_weigh(words), f"{opening}: {amount}.", positions)


def find_lost_passages(reference: Side, lost: set[int]) -> Iterator[Finding]:
    """Yield a finding for each long stretch of the reference that is missing."""
    for passage in _find_passages(reference, lost):
        yield _describe_passage("A passage was lost", reference, passage)


def find_invented_passages(answer: Side, invented: set[int]) -> Iterator[Finding]:
    """Yield a finding for each long stretch of the answer that is not on the page, or not that many times."""
    for passage in _find_passages(answer, invented):
        keys = [answer.keys[position] for position in passage]
        is_loop = len(set(keys)) <= _MAX_LOOP_VARIETY * len(keys)
        yield _describe_passage("The answer repeats itself" if is_loop else "A passage was invented", answer, passage)


def _find_passages(side: Side, missed: set[int]) -> list[list[int]]:
    passages: list[list[int]] = []
    for position in sorted(missed):
        between = side.is_in_run[passages[-1][-1] + 1 : position] if passages else []
        if not passages or sum(between) > _MAX_PASSAGE_GAP or len(between) > _MIN_PASSAGE_WORDS:
            passages.append([])
        passages[-1].append(position)
    return [passage for passage in passages if len(passage) >= _MIN_PASSAGE_WORDS]


def _describe_passage(opening: str, side: Side, passage: list[int]) -> Finding:
    words = [side.words[position] for position in passage]
    quote = _shorten(quote_words(side.words[passage[0] : passage[0] + _QUOTED_WORDS]))
    amount = _count(len(words), "word")
    number_count = sum(word.is_number for word in words)
    if number_count:
        amount += f", with {_count(number_count, 'number')}"
    return Finding(_weigh(words), f'{opening}, from "{quote}": {amount}.', frozenset(passage))


def _weigh(words: Sequence[Word]) -> int:
    return sum(_NUMBER_WEIGHT if word.is_number else 1 for word in words)


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _shorten(text: str) -> str:
    return text if len(text) <= _MAX_QUOTED_CHARS else f"{text[:_MAX_QUOTED_CHARS]}…"
