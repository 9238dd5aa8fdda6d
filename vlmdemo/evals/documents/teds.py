"""Score tables by TEDS, the tree edit distance similarity of PubTabNet and OmniDocBench.

A table is a tree of rows and their cells. Adding or removing a node costs 1, and changing a cell costs the normalized
Levenshtein distance of the texts, or 1 if the spans differ. As in OmniDocBench, header cells count as any other.

A tree of just these levels lets Zhang and Shasha's algorithm work on whole arrays. It finds the same distance as the
general APTED of those benchmarks, which is too slow to run on a large table while a user waits.
"""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist

from vlmdemo.families.documents.structure import Rows, TableCell

_MAX_NODES = 4000  # Rows and cells beyond this many count as wrong.
_MAX_CELL_CHARS = 2000


def score_tables(written: Sequence[Rows], expected: Sequence[Rows]) -> float | None:
    """Return the mean TEDS of the expected tables, each against the likest written one. A missing one scores 0."""
    if not expected:
        return None
    written_words = [_count_words(rows) for rows in written]
    pairs = []
    for expected_index, rows in enumerate(expected):
        words = _count_words(rows)
        for written_index, other in enumerate(written_words):
            likeness = (words & other).total() / max((words | other).total(), 1)
            pairs.append((-likeness, expected_index, written_index))

    scores: dict[int, float] = {}
    taken = set()
    for _, expected_index, written_index in sorted(pairs):
        if expected_index not in scores and written_index not in taken:
            scores[expected_index] = compute_teds(written[written_index], expected[expected_index])
            taken.add(written_index)
    return sum(scores.values()) / len(expected)


def _count_words(rows: Rows) -> Counter[str]:
    return Counter(word for row in rows for cell in row for word in cell.text.split())


def compute_teds(written: Rows, expected: Rows) -> float:
    """Return 1 minus the edit distance of two tables over the number of rows and cells of the larger."""
    node_count = max(_count_nodes(written), _count_nodes(expected))
    if not written or not expected:
        return float(node_count == 0)
    kept_written = _truncate(written)
    kept_expected = _truncate(expected)
    cut_count = max(
        _count_nodes(written) - _count_nodes(kept_written), _count_nodes(expected) - _count_nodes(kept_expected)
    )
    distance = _measure_distance(kept_expected, kept_written) + cut_count
    return max(0.0, 1 - distance / node_count)


def _count_nodes(rows: Rows) -> int:
    return sum(len(row) + 1 for row in rows)


def _truncate(rows: Rows) -> Rows:
    kept = []
    room = _MAX_NODES
    for row in rows:
        if room <= 0:
            break
        kept.append(row[: room - 1])
        room -= len(row) + 1
    return tuple(kept)


def _measure_distance(first: Rows, second: Rows) -> float:
    """Return the tree edit distance. Nodes are taken in postorder, so each row comes just after its cells."""
    widths = np.array([len(row) for row in second])
    row_ends = np.cumsum(widths + 1)
    row_starts = row_ends - widths - 1
    cell_ends = np.setdiff1d(np.arange(1, row_ends[-1] + 1), row_ends)
    second_cells = [cell for row in second for cell in row]
    cell_costs = _compare_cells([cell for row in first for cell in row], second_cells)

    # Item n is the distance from the nodes of `first` so far to the first n nodes of `second`.
    distances = np.arange(row_ends[-1] + 1, dtype=float)
    cell_count = 0
    for row in first:
        before_row = distances
        row_costs = cell_costs[cell_count : cell_count + len(row)]
        cell_count += len(row)
        for costs in row_costs:
            best = distances + 1
            best[cell_ends] = np.minimum(best[cell_ends], distances[cell_ends - 1] + costs)
            best[row_ends] = np.minimum(best[row_ends], distances[row_starts] + widths + 1)  # The cell becomes a row.
            distances = _allow_insertions(best)
        best = distances + 1
        best[row_ends] = np.minimum(best[row_ends], before_row[row_starts] + _compare_rows(row_costs, widths))
        best[cell_ends] = np.minimum(best[cell_ends], before_row[cell_ends - 1] + len(row) + 1)  # It becomes a cell.
        distances = _allow_insertions(best)
    return float(distances[-1])


def _compare_cells(first: list[TableCell], second: list[TableCell]) -> np.ndarray:
    """Return the cost of changing each of the first cells into each of the second."""
    costs = cdist(_list_texts(first), _list_texts(second), scorer=Levenshtein.normalized_distance)
    for span in ("row_span", "column_span"):
        first_spans = np.array([getattr(cell, span) for cell in first])
        second_spans = np.array([getattr(cell, span) for cell in second])
        costs[first_spans[:, None] != second_spans] = 1
    return costs


def _list_texts(cells: list[TableCell]) -> list[str]:
    return [" ".join(unicodedata.normalize("NFKC", cell.text[:_MAX_CELL_CHARS]).split()) for cell in cells]


def _compare_rows(row_costs: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Return the edit distance from one row's cells to those of each row of the other table."""
    first_cells = np.cumsum(widths) - widths
    rows_by_width = defaultdict(list)
    for index, width in enumerate(widths.tolist()):
        rows_by_width[width].append(index)

    result = np.empty(len(widths))
    for width, rows in rows_by_width.items():
        cells = first_cells[rows][:, None] + np.arange(width)  # (rows, width)
        distances = np.tile(np.arange(width + 1.0), (len(rows), 1))
        for costs in row_costs:
            best = distances + 1
            best[:, 1:] = np.minimum(best[:, 1:], distances[:, :-1] + costs[cells])
            distances = _allow_insertions(best)
        result[rows] = distances[:, -1]
    return result


def _allow_insertions(distances: np.ndarray) -> np.ndarray:
    """Lower each distance to at most 1 more than the one before it."""
    steps = np.arange(distances.shape[-1])
    return np.minimum.accumulate(distances - steps, axis=-1) + steps
