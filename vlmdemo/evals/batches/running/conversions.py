"""Scores the pages that a batch converts to Markdown, each against its reference.

The reference is a table's expected text, or else a file beside the input, or else the page's text layer. The first two
may be about a whole document, and are then divided among its pages by `page_split`.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from vlmdemo.chat.column import Column
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Progress
from vlmdemo.evals.batches.questions import Question, ReferenceFile
from vlmdemo.evals.batches.running.cells import Cell, Outcome
from vlmdemo.evals.batches.running.page_split import split_among_pages
from vlmdemo.evals.batches.storage.results import has_answer
from vlmdemo.evals.documents.comparison import DocumentCheck, check_document
from vlmdemo.evals.documents.references import Reference, make_text_reference, read_text_layer_reference
from vlmdemo.evals.scoring.scorer import score_answer
from vlmdemo.families.documents.markdown import write_markdown
from vlmdemo.families.documents.parsing import parse_document
from vlmdemo.families.documents.structure import Document
from vlmdemo.media import Media, open_media

_DECIMALS = 4
_MIN_REFERENCE_SCORE = 0.95
_PAGE_BREAK = re.compile(r"\f|<!-- page break -->")  # As pdftotext writes it, and as we do.
_HYPHENATION = re.compile(r"(?<=[^\W\d])[-\u00ad]\s(?=[^\W\d])")  # "Ef- fects"
_FORMULA_DELIMITER = re.compile(r"\\[()]")
_NO_TEXT_LAYER = "Not scored: it has no text layer. Put its true text beside the file, as a .md or .txt of that name."
_PAGES_UNKNOWN = (
    "Not scored: the reference is about the whole document, and a page without a text layer has not been converted, "
    "so it cannot be divided among the pages."
)


class ScoredPage(NamedTuple):
    fields: dict[str, Any]  # For the cell's line.
    check: DocumentCheck | None = None


class ConversionScorer:
    """Knows the references of a batch's conversions, and the answers that are needed to divide them among pages."""

    def __init__(self) -> None:
        self._text_layers: dict[Media, Reference | None] = {}
        self._pages: dict[Question, list[Media]] = {}  # All the pages that a question's own reference is about.
        self._answers: dict[tuple[Question, Column], dict[Media, str]] = defaultdict(dict)  # As plain text.

    def read_references(self, cells: Sequence[Cell], settings: Settings) -> Iterator[Progress]:
        """Read the text layers that scoring will need."""
        asked_pages: dict[Question, dict[Media, None]] = defaultdict(dict)
        for cell in cells:
            if cell.question.is_conversion and cell.media:
                asked_pages[cell.question][cell.media] = None
        for index, (question, asked) in enumerate(asked_pages.items()):
            pages = list(asked)
            if question.reference and question.page:  # The file beside a document is about all its pages.
                pages = _open_all_pages(question, settings)
            self._pages[question] = pages
            if len(pages) == 1 and question.expected:
                continue
            for page in pages:
                yield Progress("Reading the documents' own text", index / len(asked_pages), detail=page.name)
                if page not in self._text_layers:
                    self._text_layers[page] = read_text_layer_reference(page)

    def record(self, cell: Cell, outcome: Outcome) -> None:
        """Take note of a finished cell. Its answer guides the division of a reference if its page has no text layer."""
        if cell.media and self.depends_on_other_pages(cell):
            text = _write_plain_text(parse_document(outcome["text"])) if has_answer(outcome) else ""
            self._answers[cell.question, cell.column][cell.media] = text

    def depends_on_other_pages(self, cell: Cell) -> bool:
        """Tell whether the cell can be scored only once its column has converted the document's other pages."""
        pages = self._pages.get(cell.question, ())
        is_divided = len(pages) > 1 and bool(_list_true_texts(cell.question))
        return is_divided and not all(self._text_layers[page] for page in pages)

    def score(self, cell: Cell, outcome: Outcome, metric: str | None) -> ScoredPage:
        """Return the page's scores against whichever of its references gives the best, or why it has none."""
        # What the model cannot do loses the whole page. Any other failure, such as a missing file, is not scored.
        if not cell.media or not (has_answer(outcome) or outcome.get("model_failed")):
            return ScoredPage({"expected": []})
        question = cell.question
        references = self._find_references(cell, cell.media)
        if not references:
            reason = _PAGES_UNKNOWN if _list_true_texts(question) else _NO_TEXT_LAYER
            fields = dict.fromkeys(("reference", "table_score", "lost_numbers", "invented_numbers"))
            return ScoredPage(fields | {"expected": [], "findings": [reason]})

        document = parse_document(outcome.get("text", ""))
        checks = [check_document(document, reference, cell.media) for _, reference in references]
        check = max(checks, key=lambda check: check.score)
        _, reference = references[checks.index(check)]
        fields = {
            "expected": [text for text, _ in references] if question.expected else [],
            "correct": round(check.score, _DECIMALS),
            "unsure": False,
            "given": "",
            "rule": "text score",
            "reference": reference.kind,
            "table_score": None if check.table_score is None else round(check.table_score, _DECIMALS),
            "lost_numbers": list(check.lost_numbers),
            "invented_numbers": list(check.invented_numbers),
            "findings": list(check.findings),
        }
        if question.reference:
            fields["findings"] = [*check.findings, *self._doubt_reference(question.reference, reference, cell.media)]
        true_texts = [text for _, reference in references if (text := _write_reference_text(reference)).strip()]
        if metric and true_texts:  # A page that is rightly blank has no characters to measure errors by.
            fields |= score_answer(_write_plain_text(document), true_texts, metric=metric)
        return ScoredPage(fields, check)

    def _doubt_reference(self, file: ReferenceFile, reference: Reference, page: Media) -> list[str]:
        """Return a finding if a reference file contradicts the text layer, as an earlier conversion would."""
        text_layer = self._text_layers.get(page)
        if not text_layer or text_layer.kind != "text layer" or reference.document is None:
            return []
        check = check_document(reference.document, text_layer, page)
        differing_count = len(check.lost_numbers) + len(check.invented_numbers)
        if check.score >= _MIN_REFERENCE_SCORE and not differing_count:
            return []
        return [
            f"The reference {file.path.name} itself differs from the PDF's own text (a match of {check.score:.0%}, "
            f"with {plural(differing_count, 'number')} lost or invented). If a model wrote it, remove it."
        ]

    def _find_references(self, cell: Cell, page: Media) -> list[tuple[str, Reference]]:
        """Return the page's references, each with its text as it was written. A text layer's is empty."""
        question = cell.question
        texts = _list_true_texts(question)
        if not texts:
            text_layer = self._text_layers[page]
            return [("", text_layer)] if text_layer else []
        pages = self._pages[question]
        if len(pages) != 1:
            guides = self._list_guides(cell)
            divided = [_divide_text(text, len(pages), guides) for text in texts]
            texts = [parts[[other.page for other in pages].index(page.page)] for parts in divided if parts]
        return [(text, make_text_reference(text, "expected" if question.expected else "file")) for text in texts]

    def _list_guides(self, cell: Cell) -> tuple[str, ...]:
        """Return some text of each of the document's pages, or nothing if a page's is not known."""
        answers = self._answers[cell.question, cell.column]
        guides = []
        for page in self._pages[cell.question]:
            text_layer = self._text_layers[page]
            if not text_layer and page not in answers:
                return ()
            guides.append(text_layer.text if text_layer else answers[page])
        return tuple(guides)


def _list_true_texts(question: Question) -> list[str]:
    return [question.reference.text] if question.reference else list(question.expected)


def _open_all_pages(question: Question, settings: Settings) -> list[Media]:
    """Return all the pages of a question's file, or none if there are too many to open."""
    assert question.path
    try:
        return open_media(question.path, settings)
    except UserError:
        return []


@lru_cache(maxsize=32)
def _divide_text(text: str, page_count: int, guides: tuple[str, ...]) -> list[str]:
    """Return each page's part of a reference, or nothing if that takes guides and there are none."""
    marked_pages = _PAGE_BREAK.split(text.rstrip("\f\n"))
    if len(marked_pages) == page_count:
        return marked_pages
    return [write_markdown(part) for part in split_among_pages(parse_document(text), guides)] if guides else []


def _write_plain_text(document: Document) -> str:
    """Return a document's text without markup, hyphenation, running headers and footers."""
    lines = []
    for block in document.blocks:
        if block.kind not in ("page_header", "page_footer"):
            lines += [block.text, *(" ".join(cell.text for cell in row) for row in block.rows)]
    text = "\n".join(line for line in lines if line)
    return _HYPHENATION.sub("", _FORMULA_DELIMITER.sub("", text))


def _write_reference_text(reference: Reference) -> str:
    """Return a reference as `_write_plain_text` would. Of a text layer, that is the lines with a word that counts."""
    if reference.document is not None:
        return _write_plain_text(reference.document)
    text = reference.text
    line_numbers = {text.count("\n", 0, word.span.start) for word in reference.words if not word.is_optional}
    lines = [line for number, line in enumerate(text.split("\n")) if number in line_numbers]
    return _HYPHENATION.sub("", "\n".join(lines))
