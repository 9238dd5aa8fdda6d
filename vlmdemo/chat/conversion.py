"""A conversion is one column's answer to a message with the task "markdown". It has an exchange for each page.

Each page is sent alone. A later question gets the conversion as one question and one answer in Markdown.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vlmdemo.chat.exchange import Exchange
from vlmdemo.engine.job import check_pages
from vlmdemo.families.documents.markdown import join_pages
from vlmdemo.families.documents.parsing import parse_document
from vlmdemo.families.documents.structure import Document
from vlmdemo.families.request import Turn
from vlmdemo.media import Picture


@dataclass(frozen=True)
class Conversion:
    """The exchanges of one conversion, as they are now."""

    turns: range  # Their positions in the thread.
    pages: Sequence[Exchange]

    @property
    def question(self) -> Turn:
        """The message as the user sent it, with all its pages."""
        return join_question(self.pages)

    @property
    def markdown(self) -> str:
        """The whole document. A page that is cut off or missing says so in its place."""
        return join_pages([page.markdown for page in self.pages])

    @property
    def file_name(self) -> str:
        """The name under which to save the Markdown."""
        media = self.pages[0].question.media
        return f"{media[0].path.stem if media else 'document'}.md"

    @property
    def converted_count(self) -> int:
        """The number of pages that the model has written to their end."""
        return sum(page.answer.finish == "stop" for page in self.pages)

    @property
    def progress(self) -> str:
        """Words such as "Page 3 of 12" for the page that is under way, or an empty string once none is."""
        for number, page in enumerate(self.pages, start=1):
            if not page.answer.finish:
                return f"Page {number} of {len(self.pages)}"
        return ""

    @property
    def error(self) -> str:
        """The first page's error if the conversion failed as a whole, so that no page has any text."""
        if any(page.answer.tokens for page in self.pages):
            return ""
        return next((page.error for page in self.pages if page.error), "")

    @property
    def can_resume(self) -> bool:
        """Whether any page was stopped, failed, was never asked, or was cut off and can go on."""
        return any(is_resumable(page) for page in self.pages)


def is_resumable(page: Exchange) -> bool:
    """Return whether Resume takes a page up again. A loop or a full context would only end in the same way."""
    return page.answer.finish in (None, "stopped", "error", "time") or page.can_continue


def split_question(question: Turn) -> list[Turn]:
    """Return a question for each page of a conversion. Any other question stays whole."""
    if not question.is_conversion:
        return [question]
    check_pages(question.media)
    return [replace(question.with_media([page]), page_index=index) for index, page in enumerate(question.media)]


def join_question(exchanges: Sequence[Exchange]) -> Turn:
    """Return the message that `split_question` made these exchanges' questions from."""
    first_question = exchanges[0].question
    if len(exchanges) == 1:
        return first_question
    return first_question.with_media(media for exchange in exchanges for media in exchange.question.media)


def list_messages(thread: Sequence[Exchange]) -> Iterator[range]:
    """Yield the turns of each message that the user sent. Only a conversion has more than one."""
    start = 0
    for turn in range(1, len(thread) + 1):
        if turn == len(thread) or thread[turn].question.page_index == 0:
            yield range(start, turn)
            start = turn


def find_message(thread: Sequence[Exchange], turn: int) -> range:
    """Return the turns of the message that this turn belongs to."""
    stop = turn + 1
    while stop < len(thread) and thread[stop].question.page_index:
        stop += 1
    return range(max(turn - thread[turn].question.page_index, 0), stop)


def flatten_to_turns(exchanges: Sequence[Exchange]) -> tuple[Turn, ...]:
    """Return the user and assistant turns that a model is sent for these exchanges.

    An answer's reasoning is left out. A question that got no answer stays in.
    """
    turns = []
    for message in list_messages(exchanges):
        first = exchanges[message.start]
        if first.question.is_conversion:
            conversion = Conversion(message, exchanges[message.start : message.stop])
            turns += [_recall_question(conversion), Turn.from_assistant(conversion.markdown)]
            continue
        turns.append(first.question)
        answer_text = first.answer.text
        if answer_text:
            turns.append(Turn.from_assistant(answer_text))
    return tuple(turns)


def _recall_question(conversion: Conversion) -> Turn:
    """Return a conversion's question for the history. Several pages are only named, or they would fill the context."""
    question = conversion.question
    if len(conversion.pages) == 1:
        return question
    file_names = dict.fromkeys(media.path.name for media in question.media)
    return Turn.from_user(f"Convert {', '.join(file_names)} to Markdown.")


def find_document(exchange: Exchange) -> Document | None:
    """Return the document of an answer to To Markdown, or of one in DocTags to a typed prompt. Others have none."""
    if exchange.document is not None:
        return exchange.document
    text = exchange.answer.text
    if not text.lstrip().startswith("<doctag>"):
        return None
    return parse_document(text, exchange.visuals[-1] if find_page(exchange) else None)


def find_page(exchange: Exchange) -> Picture | None:
    """Return the picture that was transcribed, or None if it is missing or the model was given several."""
    inputs = [visual.media for visual in exchange.visuals] or exchange.question.media
    return inputs[0] if len(inputs) == 1 and isinstance(inputs[0], Picture) else None
