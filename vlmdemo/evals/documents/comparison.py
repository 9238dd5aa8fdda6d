"""Check a transcribed page against its reference: a score, what was lost or invented, and where.

The score is the F1 of the words. Each word of the reference can be found once, so a loop costs as invented text does.
Order is not scored, since a text layer's own order is often not the reader's.

A model may keep or leave out running headers and footers, page numbers, bullets, list numbers, footnote marks, slanted
watermarks and text inside figures. Headers and figures are told by their place and shape, which can go wrong both ways:
a bar chart with no caption counts as text.

A number's sign and decimal point matter, and so does a changed currency or percent sign. A number that only names
something, as in "Table 1" or "[22]", counts as a word.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vlmdemo.evals.documents.alignment import Side, align_words
from vlmdemo.evals.documents.findings import Finding, find_invented_passages, find_lost_passages, find_table_losses
from vlmdemo.evals.documents.page_layout import measure_height
from vlmdemo.evals.documents.references import Reference, read_text_layer_reference
from vlmdemo.evals.documents.teds import score_tables
from vlmdemo.evals.documents.words import Word, attach_unit, list_words
from vlmdemo.families.documents.structure import Box, Document, Rows, TextSpan
from vlmdemo.media import Media
from vlmdemo.media.text_layer import join_boxes, measure_gap

_MAX_FINDINGS = 8
_MAX_FIGURE_WORDS = 200  # More than this at a page's figures is taken for a loop.
_MIN_SENTENCE_WORDS = 6
_MIN_FIGURE_LINES = 4  # A lower figure, such as a logo, does not account for a block of text.


@dataclass(frozen=True)
class DocumentCheck:
    """How well a transcription agrees with its reference."""

    score: float  # The F1 of the words, in any order.
    table_score: float | None  # TEDS, or None if the reference has no table.
    lost_numbers: list[str]
    invented_numbers: list[str]
    lost_boxes: list[Box]  # They are in the pixels of the whole page.
    invented_spans: list[TextSpan]
    findings: list[str]  # The weightiest comes first.


def check_document(document: Document, reference: Reference, page: Media | None = None) -> DocumentCheck:
    """Compare a transcription with its reference. If that is a text, the `page` tells where the lost words are."""
    written = list_words(document)
    layer: Reference | None = reference
    expected = list(reference.words)
    if reference.document is not None:
        layer = read_text_layer_reference(page) if page else None
        # A text may leave out the page's headers and figures, which are no invention for that.
        expected += [word for word in layer.words if word.is_optional] if layer else []
    answer, truth = align_words(written, expected)
    lost = truth.list_missed()
    invented = answer.list_missed()

    findings: list[Finding] = []
    lost_on_page: list[int] = []
    if layer:
        answer_on_page, page_side = (answer, truth) if layer is reference else align_words(written, layer.words)
        lost_on_page = _select_by_key(page_side, [expected[position] for position in lost])
        unchecked = _find_figure_text(answer_on_page, layer).intersection(invented)
        if unchecked:
            invented = [position for position in invented if position not in unchecked]
            findings.append(_describe_unchecked([written[position] for position in sorted(unchecked)]))

    expected_tables = _list_tables(reference.document)
    if expected_tables or layer is reference:
        table_losses = find_table_losses(reference, set(lost))
        explained = {position for finding in table_losses for position in finding.positions}
    else:
        table_losses = find_table_losses(layer, set(lost_on_page)) if layer else []
        explained = set()
    findings += table_losses
    findings += find_lost_passages(truth, set(lost) - explained)
    findings += find_invented_passages(answer, set(invented))
    findings.sort(key=lambda finding: -finding.weight)

    lost_words = [expected[position] for position in lost]
    invented_words = [written[position] for position in invented]
    return DocumentCheck(
        score=_compute_f1(truth, len(lost), len(invented)),
        table_score=score_tables(_list_tables(document), expected_tables),
        lost_numbers=_list_numbers(lost_words, invented_words),
        invented_numbers=_list_numbers(invented_words, lost_words),
        lost_boxes=_join_neighbouring_boxes(layer.words, lost_on_page) if layer else [],
        invented_spans=_join_neighbouring_spans(written, invented),
        findings=[finding.sentence for finding in findings[:_MAX_FINDINGS]],
    )


def _list_numbers(words: list[Word], opposite: list[Word]) -> list[str]:
    """Return the numbers among the words, with their units where only those tell them from the opposite ones."""
    opposite_keys = {word.key for word in opposite}
    return [attach_unit(word) if word.key in opposite_keys else word.text for word in words if word.is_number]


def _describe_unchecked(words: list[Word]) -> Finding:
    sentence = f"{len(words)} of the answer's words stand where the page has a figure, and were not checked."
    numbers = [attach_unit(word) for word in words if word.is_number]
    if numbers:
        sentence += f" The numbers among them: {', '.join(numbers)}."
    return Finding(0, sentence, frozenset())


def _is_running_prose(words: list[Word]) -> bool:
    """Return whether a block's words are whole sentences, unlike the labels of a figure."""
    last = words[-1]
    is_long = len(words) >= _MIN_SENTENCE_WORDS
    return is_long and last.span.cell is None and last.source.rstrip().endswith(tuple(".!?。"))


def _list_tables(document: Document | None) -> list[Rows]:
    return [block.rows for block in document.blocks if block.rows] if document else []


def _compute_f1(truth: Side, lost_count: int, invented_count: int) -> float:
    """Return the F1 of the words that count. The pieces of a divided word count as one."""
    pairs = zip(truth.words, truth.partners, strict=True)
    found_count = len({partner for word, partner in pairs if partner is not None and not word.is_optional})
    total = 2 * found_count + lost_count + invented_count
    return 2 * found_count / total if total else 1.0


def _select_by_key(page_side: Side, lost_words: list[Word]) -> list[int]:
    """Return the positions of the page's words that the answer lacks and that the reference counts as lost."""
    remaining = Counter(word.key for word in lost_words)
    positions = []
    for position in page_side.list_missed():
        key = page_side.keys[position]
        if remaining[key] > 0:
            remaining[key] -= 1
            positions.append(position)
    return positions


def _find_figure_text(answer: Side, layer: Reference) -> set[int]:
    """Return the words of the blocks that are not in the layer, and come between text above a figure and text below.

    Those may be read from a picture, of which the layer knows nothing.
    """
    positions_by_block = defaultdict(list)
    for position, word in enumerate(answer.words):
        positions_by_block[word.span.block].append(position)

    found: set[int] = set()
    pending: list[int] = []
    above: Box | None = None
    for positions in positions_by_block.values():
        partners = [answer.partners[position] for position in positions if answer.is_in_run[position]]
        boxes = [box for partner in partners if partner is not None and (box := layer.words[partner].box)]
        if len(boxes) < len(positions) / 2:
            if not _is_running_prose([answer.words[position] for position in positions]):
                pending += positions
            continue
        if above and any(_lies_between(figure, above, boxes[0]) for figure in layer.figures):
            found.update(pending)
        pending = []
        above = boxes[-1]
    return found if len(found) <= _MAX_FIGURE_WORDS else set()


def _lies_between(figure: Box, above: Box, below: Box) -> bool:
    """Return whether a large figure fills most of the space between two words."""
    height = measure_height(figure)
    is_large = height >= max(_MIN_FIGURE_LINES * measure_height(above), (below[1] - above[3]) / 2)
    return is_large and above[1] <= figure[1] and figure[3] <= below[3]


def _join_neighbouring_boxes(words: Sequence[Word], positions: list[int]) -> list[Box]:
    boxes: list[Box] = []
    previous = None
    for position in positions:
        box = words[position].box
        if box is None:
            continue
        height = measure_height(box)
        if (
            previous == position - 1
            and abs(box[1] - boxes[-1][1]) < height / 2
            and measure_gap(box, boxes[-1]) < height
        ):
            boxes[-1] = join_boxes(boxes[-1], box)
        else:
            boxes.append(box)
        previous = position
    return boxes


def _join_neighbouring_spans(words: Sequence[Word], positions: list[int]) -> list[TextSpan]:
    spans: list[TextSpan] = []
    previous = None
    for position in positions:
        span = words[position].span
        if previous == position - 1 and (span.block, span.cell) == (spans[-1].block, spans[-1].cell):
            spans[-1] = replace(spans[-1], end=span.end)
        else:
            spans.append(span)
        previous = position
    return spans
