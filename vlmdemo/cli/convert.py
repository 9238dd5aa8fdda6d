"""How `vlmdemo ask --task markdown` prints a conversion: the Markdown on standard output, and all else on stderr."""

from collections.abc import Iterable

from vlmdemo.chat.conversation import ExchangeEvent
from vlmdemo.chat.conversion import Conversion
from vlmdemo.chat.exchange import Exchange
from vlmdemo.cli.output import Output
from vlmdemo.core.units import plural
from vlmdemo.engine.answer import Finished, Progress, Token
from vlmdemo.evals.batches.questions import ReferenceFile
from vlmdemo.evals.batches.reading.reference_files import read_reference_beside
from vlmdemo.evals.documents.comparison import check_document
from vlmdemo.evals.documents.references import make_text_reference, read_text_layer_reference
from vlmdemo.families.documents.markdown import join_pages
from vlmdemo.media import format_pages
from vlmdemo.views.detail import list_detail_warnings
from vlmdemo.views.summary import list_answer_facts


class ConversionPrinter:
    """Prints each page as soon as it ends, so that whatever ends the command, the finished pages are kept."""

    def __init__(self, conversion: Conversion, output: Output) -> None:
        self._conversion = conversion
        self._output = output
        self._printed_count = 0
        self._printed_chars = 0
        # These are read before anything is printed, since the output may go to just such a file.
        paths = {page.question.media[0].path for page in conversion.pages}
        self._reference_files = {path: read_reference_beside(path) for path in paths}

    def print_pages(self, steps: Iterable[ExchangeEvent]) -> None:
        """Show the progress of a conversion, and print its pages."""
        for page, event in steps:
            if isinstance(event, Finished):
                self._print_page(page)
            elif isinstance(event, Progress):
                stage = f"{self._conversion.progress}: {event.stage}"
                self._output.progress(Progress(stage, event.fraction, event.detail))
            elif isinstance(event, Token):
                stage = f"{self._conversion.progress}: Writing"
                self._output.progress(Progress(stage, detail=plural(len(page.answer.tokens), "token")))

    def print_ending(self) -> None:
        """Say which pages are missing, in the Markdown too, and how to convert them."""
        pages = self._conversion.pages
        if self._printed_count:
            self._print_markdown(len(pages))
        missing = [page for page in pages if page.answer.finish in (None, "stopped", "error")]
        if not missing:
            return
        numbers_by_file: dict[str, list[int]] = {}
        for page in missing:
            (media,) = page.question.media
            numbers_by_file.setdefault(media.path.name, []).extend([media.page] if media.page else [])
        remainders = [
            f"{name} with --pages {format_pages(numbers)}" if numbers else name
            for name, numbers in numbers_by_file.items()
        ]
        self._output.note(
            f"Converted {len(pages) - len(missing)} of {len(pages)}. For the rest, ask again about "
            f"{' and about '.join(remainders)}, and write it to another file."
        )

    def _print_page(self, page: Exchange) -> None:
        if page.answer.tokens or self._printed_count:
            self._printed_count = self._conversion.pages.index(page) + 1
            self._print_markdown(self._printed_count)
        name = page.question.media[0].name
        if page.error:
            self._output.failed = True
            if len(self._conversion.pages) > 1 or page.answer.tokens:  # Otherwise it is the command's own error.
                self._output.note(f"vlmdemo: {name}: {page.error}")
        elif not self._output.as_json:
            self._output.note(f"{name} [{', '.join(list_answer_facts(page.answer))}]")
            for note in _list_page_notes(page, self._reference_files[page.question.media[0].path]):
                self._output.note(f"  {note}")

    def _print_markdown(self, page_count: int) -> None:
        """Print what has not been printed of the document's first pages."""
        if self._output.as_json:
            return
        markdown = join_pages([page.markdown for page in self._conversion.pages[:page_count]])
        self._output.write(markdown[self._printed_chars :])
        self._printed_chars = len(markdown)


def _list_page_notes(page: Exchange, reference_file: ReferenceFile | None) -> list[str]:
    started = page.answer.started
    assert started
    warnings = [warning for visual in page.visuals for warning in list_detail_warnings(visual)]
    notes = [*started.notes, *warnings, page.page_problem, page.grounding_result.note]
    if page.answer.finish == "length":
        notes.append("Raise --max-new-tokens.")
    return [str(note) for note in (*notes, *_check_page(page, reference_file)) if note]


def _check_page(page: Exchange, reference_file: ReferenceFile | None) -> list[str]:
    """Return what was lost or invented, by a reference file for this one page, or else by a PDF's own text."""
    (media,) = page.question.media
    lines = []
    reference = read_text_layer_reference(media)
    source = f"the PDF's {reference.kind}" if reference else ""
    if reference_file and not (media.page or media.region):
        reference = make_text_reference(reference_file.text, "file")
        source = reference_file.path.name
    elif reference_file and media.page == 1:  # Dividing it among the pages may take the answers for all of them.
        lines.append(f"To check the pages against {reference_file.path.name}, run a batch with this task.")
    if reference is None or page.document is None:
        return lines
    check = check_document(page.document, reference, media)
    lines += [f"Match with {source}: {check.score:.0%}.", *check.findings]
    for label, numbers in (("Lost numbers", check.lost_numbers), ("Invented numbers", check.invented_numbers)):
        if numbers:
            lines.append(f"{label}: {'; '.join(numbers)}")
    return lines
