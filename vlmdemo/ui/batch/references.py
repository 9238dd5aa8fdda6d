"""Shows, before a batch converts documents to Markdown, what each will be held against."""

from collections import Counter
from collections.abc import Sequence
from html import escape

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.questions import Question
from vlmdemo.evals.documents.references import read_text_layer_reference
from vlmdemo.families.geometry import pick_evenly
from vlmdemo.media import cut_region, parse_pages
from vlmdemo.ui.visitor import Visitor

# The preview is drawn at every change, so it opens only so many files, and reads only so many pages of each.
_MAX_FILES = 20
_MAX_PAGES = 3

_LAYER_NAMES = {
    "text layer": "the PDF's own text",
    "OCR layer": "its hidden OCR layer, a weaker reference",
    None: "no text layer, so not scored",
}


def render_references(questions: Sequence[Question], visitor: Visitor, settings: Settings) -> str:
    """Return a list of the documents with their references, or "" if none is converted."""
    conversions = [question for question in questions if question.is_conversion]
    entries = []
    for question in conversions[:_MAX_FILES]:
        name = question.file + (f", page {question.page}" if question.page else "")
        entries.append(f"<li><b>{escape(name)}</b>: {escape(_describe_reference(question, visitor, settings))}</li>")
    if len(conversions) > _MAX_FILES:
        entries.append(f"<li>And {len(conversions) - _MAX_FILES:,} more, by the same rules</li>")
    return f'<ul class="references" aria-label="References">{"".join(entries)}</ul>' if entries else ""


def _describe_reference(question: Question, visitor: Visitor, settings: Settings) -> str:
    if question.expected:
        return "the table's expected text"
    if question.reference:
        return question.reference.path.name
    if question.path is None:
        return question.problem or _LAYER_NAMES[None]
    try:
        pages = visitor.open_file(question.path, settings, parse_pages(str(question.page or "")))
        indices = pick_evenly(range(len(pages)), _MAX_PAGES)
        layers = [read_text_layer_reference(cut_region(pages[index], question.region)) for index in indices]
    except UserError as error:
        return str(error)
    kinds = Counter(layer.kind if layer else None for layer in layers)
    if len(kinds) == 1:
        description = _LAYER_NAMES[next(iter(kinds))]
    else:
        description = "; ".join(f"for {plural(count, 'page')}, {_LAYER_NAMES[kind]}" for kind, count in kinds.items())
    return description + (f" (going by {len(layers)} of its {len(pages):,} pages)" if len(layers) < len(pages) else "")
