"""The Python API: the names in `vlmdemo.__all__`.

They read the same settings as the commands do, once, on first use, and they all share one engine. The engine is
imported late, so that `inspect` does not load torch.

Arguments that look unused are passed on through `locals()`: see `calls.py`. docs/api.md describes them for users.
"""

import hashlib
import logging
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from PIL import Image, ImageOps

from vlmdemo.api import calls
from vlmdemo.api.lines import make_message_line
from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.conversion import Conversion, list_messages
from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.searches import make_search_refusal
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.core.proxies import exempt_loopback
from vlmdemo.core.settings import Settings, describe_found_file, load_settings
from vlmdemo.engine.answer import Finished
from vlmdemo.engine.checkpoints import resolve, use_entries
from vlmdemo.engine.checkpoints.registry import list_added_names
from vlmdemo.engine.gpu_probe import guess_device_kind
from vlmdemo.engine.job import check_options
from vlmdemo.engine.text_stream import AnswerReader
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY
from vlmdemo.families.documents.markdown import join_pages
from vlmdemo.families.request import Turn
from vlmdemo.media import parse_region

if TYPE_CHECKING:
    from vlmdemo.api.web_page.destination import WebPageFile
    from vlmdemo.engine.engine import Engine

File = str | os.PathLike[str] | Image.Image
Fields = str | Sequence[str] | dict[str, Any]  # Names, or a JSON Schema.
# A region's corners in pixels, or a span's start and end in seconds. As text, they have commas between them.
Coordinates = Sequence[float] | str | None

T = TypeVar("T")

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")  # A Pillow image in any other mode is written as a TIFF.

log = logging.getLogger("vlmdemo")

_image_lock = threading.Lock()
_setup_lock = threading.RLock()  # It is reentrant, since making the engine asks for the settings.


def models() -> list[dict[str, Any]]:
    """Return the models on offer, with their sizes, licences and whether they fit this machine."""
    from vlmdemo.engine.offers import describe_model, list_offered_models

    settings = _get_settings()
    names = list_offered_models(settings) + list_added_names()  # The latter are on servers added in the page.
    return [asdict(describe_model(resolve(name), _get_engine().pool, settings)) for name in names]


def inspect(
    file: File,
    *,
    model: str | None = None,
    budget: int | str = "auto",
    pages: str = "",
    region: Coordinates = None,
    span: Coordinates = None,
    trim: bool = False,
    task: str | None = None,
    frames: int | None = None,
) -> list[dict[str, Any]]:
    """Return how a model resizes and tiles each page of a file. No weights are needed.

    With no `model`, one model of each family is used. A `task` decides what the budget "auto" comes to.
    With the task "when", `search` has the plan for searching the clip.
    """
    arguments = dict(locals())
    settings = _get_settings()
    path = _make_path(file)
    model_ids = ONE_OF_EACH_FAMILY if model is None else [str(model)]
    lines = calls.inspect_file(path, model_ids, arguments, settings, guess_device_kind(settings.device))
    return [{"file": str(path)} | line for line in lines]


class Chat:
    """A conversation with one model. With no `model`, it uses this machine's default.

    `trim` leaves out the blank margins of pictures. `closer` asks again about the part of a picture that the model
    attended to, and keeps the surest answer. `pruning` is the share of a video's tokens to drop. `fields` makes each
    answer a JSON object. `box_format`, such as "yxyx/1000", says how to read the model's boxes and points. `frames`
    is how many frames of a video are sent.
    """

    def __init__(
        self,
        model: str | None = None,
        *,
        four_bit: bool | None = None,
        budget: int | str = "auto",
        system: str = "",
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        presence_penalty: float | None = None,
        seed: int | None = None,
        max_new_tokens: int | None = None,
        pruning: float = 0.0,
        trim: bool = False,
        closer: bool = False,
        fields: Fields = "",
        box_format: str | None = None,
        frames: int | None = None,
    ) -> None:
        """Check the options and resolve the model's name. The weights are not loaded until the first question."""
        self._options = calls.build_options(locals())
        settings = _get_settings()  # This comes before `resolve`, since it makes the settings file's names known.
        model_id = _get_engine().default_model if model is None else resolve(str(model)).id
        column = Column(model_id, settings.four_bit if four_bit is None else four_bit)
        self._conversation = Conversation([column], self._options)
        self._conversation.client = str(id(self))  # Each chat gets its own fair share of the device.
        # The reference is weak, so that a stream is closed as soon as its caller drops it.
        self._latest_stream: weakref.ref[Generator[str, None, None]] | None = None
        self._web_pages: dict[Path, WebPageFile] = {}  # Those that this chat has written, and so may write again.

    @property
    def answers(self) -> list[dict[str, Any]]:
        """All the answers so far, as `ask` returns them."""
        last_turns = [turns[-1] for turns in list_messages(self._exchanges)]
        ended_turns = [turn for turn in last_turns if self._exchanges[turn].answer.finish]
        return [make_message_line(self._conversation, turn) for turn in ended_turns]

    def ask(
        self,
        prompt: str,
        *files: File,
        task: str | None = None,
        pages: str = "",
        region: Coordinates = None,
        span: Coordinates = None,
        trim: bool | None = None,
        closer: bool | None = None,
        html: str | os.PathLike[str] | None = None,
        title: str = "",
        note: str = "",
    ) -> dict[str, Any]:
        """Return the answer, with its `text`, its `marks`, and its token counts and timings.

        With a `task` such as "point", the prompt names the object to look for. `pages` chooses a document's pages, as
        in "1-3,7". `region` cuts each file to a box, and `span` cuts each clip to a range of seconds. `trim` and
        `closer` override the chat's options for this question alone.

        The task "markdown" converts each page alone, and the answer has the whole document as `markdown`.
        The task "when" searches a clip, and the answer has `moments`, a list of `[start, end]` in seconds.

        `html` names a new file, to which the chat so far is written as a web page with this `title` and `note`.
        A later question of the same chat may name that file again.
        """
        web_page = _prepare_web_page(html, title, note, self._web_pages)
        pieces = self.stream(prompt, *files, task=task, pages=pages, region=region, span=span, trim=trim, closer=closer)
        for _ in pieces:
            pass
        if web_page:
            web_page.write_conversation(self._conversation)
        return make_message_line(self._conversation, len(self._conversation) - 1)

    def stream(
        self,
        prompt: str,
        *files: File,
        task: str | None = None,
        pages: str = "",
        region: Coordinates = None,
        span: Coordinates = None,
        trim: bool | None = None,
        closer: bool | None = None,
    ) -> Iterator[str]:
        """Yield the answer's text, piece by piece. Dropping the stream stops the model, and keeps what has come.

        With the task "markdown", each piece is a page's Markdown.
        """

        # This is an inner generator because it needs a reference to itself, which is made below before it first runs.
        def generate_pieces() -> Generator[str, None, None]:
            options = self._override_switches(trim=trim, closer=closer)
            paths = [_make_path(file) for file in files]
            question = calls.build_question(prompt, paths, _get_settings(), pages, task, parse_region(region, span))
            if question.is_search and closer:
                raise make_search_refusal("closer look")
            self._close_latest_stream()
            self._latest_stream = stream_reference
            self._conversation.shared = options  # The options for all its columns, of which a chat has one.
            yield from self._answer(question)

        stream = generate_pieces()
        stream_reference = weakref.ref(stream)
        return stream

    @property
    def _exchanges(self) -> list[Exchange]:
        return self._conversation.threads[0]

    def _override_switches(self, **switches: bool | None) -> Options:
        """Return the chat's options with these switches changed. One that is None stays as it is."""
        changes = {name: is_on for name, is_on in switches.items() if is_on is not None}
        return replace(self._options, **calls.validate_arguments(Options, changes))

    def _close_latest_stream(self) -> None:
        """End an answer that was only half read, so that the next question can be asked."""
        stream = self._latest_stream() if self._latest_stream else None
        if stream:
            stream.close()

    def _answer(self, question: Turn) -> Generator[str, None, None]:
        """Yield the answer's new text as it comes. If it fails or has nothing yet, the question is taken back."""
        self._conversation.ask(question)
        conversion = self._conversation.get_conversion(len(self._conversation) - 1)
        if conversion:
            yield from self._convert(conversion)
            return
        exchange = self._exchanges[-1]
        reader = AnswerReader(exchange.answer)
        try:
            with closing(self._conversation.run(_get_engine())) as steps:
                for _ in steps:
                    piece = reader.read_new().text
                    if piece:
                        yield piece
        finally:
            if exchange.error or not exchange.has_content:
                self._conversation.undo()
        if exchange.error:
            raise UserError(exchange.error)

    def _convert(self, conversion: Conversion) -> Generator[str, None, None]:
        """Yield the Markdown of each page as it ends. If no page gets any text, the question is taken back."""
        given_chars = 0
        try:
            with closing(self._conversation.run(_get_engine())) as steps:
                for page, event in steps:
                    if isinstance(event, Finished) and page.answer.tokens:
                        ended_pages = conversion.pages[: page.question.page_index + 1]
                        markdown = join_pages([ended.markdown for ended in ended_pages])
                        yield markdown[given_chars:]
                        given_chars = len(markdown)
        finally:
            if not any(page.answer.tokens for page in conversion.pages):
                self._conversation.undo()
        if conversion.error:
            raise UserError(conversion.error)
        if rest := conversion.markdown[given_chars:]:
            yield rest


def side_by_side(
    prompt: str,
    *files: File,
    columns: Sequence[str],
    task: str | None = None,
    pages: str = "",
    region: Coordinates = None,
    span: Coordinates = None,
    budget: int | str = "auto",
    system: str = "",
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    presence_penalty: float | None = None,
    seed: int | None = None,
    max_new_tokens: int | None = None,
    pruning: float = 0.0,
    trim: bool = False,
    closer: bool = False,
    fields: Fields = "",
    box_format: str | None = None,
    frames: int | None = None,
    html: str | os.PathLike[str] | None = None,
    title: str = "",
    note: str = "",
) -> list[dict[str, Any]]:
    """Put one question to several models, and return their answers. One that fails has `error`.

    Each of `columns` is a model with its own settings, written `ID,4bit,budget=N`. `html` names a new file, to which
    the comparison is written as a web page with this `title` and `note`.
    """
    options = calls.build_options(locals())
    if isinstance(columns, str) or not columns:
        raise UserError('columns must be a list, such as ["owner/name", "owner/name,4bit"].')
    conversation = Conversation([Column.parse(spec) for spec in columns], options)
    conversation.client = str(id(conversation))  # Each call gets its own fair share of the device.
    paths = [_make_path(file) for file in files]
    question = calls.build_question(prompt, paths, _get_settings(), pages, task, parse_region(region, span))
    web_page = _prepare_web_page(html, title, note, earlier={})
    latest_lines: list[dict[str, Any]] = []
    for lines in calls.stream_answers(_get_engine(), conversation, question):
        latest_lines = lines
    if web_page:
        web_page.write_conversation(conversation)
    return latest_lines


def batch(
    source: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    columns: Sequence[str] = (),
    prompts: Sequence[str] = (),
    fields: Fields = "",
    task: str | None = None,
    metric: str | None = None,
    limit: int | None = None,
    encoding: str | None = None,
    map: dict[str, str] | Sequence[str] | None = None,
    files: str | Path | None = None,
    label_format: str | None = None,
    date_order: str | None = None,
    sweep: bool = False,
    judge: str | None = None,
    criteria: str | None = None,
    reference: str | None = None,
    title: str | None = None,
    note: str | None = None,
    system: str = "",
    max_new_tokens: int | None = None,
    budget: int | str = "auto",
    box_format: str | None = None,
    frames: int | None = None,
) -> dict[str, Any]:
    """Run or resume a batch on a folder or a table.

    `columns` are the models to compare, as in `side_by_side`. `sweep` tries each at three budgets, and in 4-bit too.
    `prompts` are put to each file, or to a table's rows that have none. `metric` names the score, `limit` is the size
    of a sample of the questions, and `encoding` is the table's text encoding.

    `map` gives the heading of a table's column for each role, such as `{"prompt": "Frage"}`. `files` is the folder of
    its files, `label_format` says how its true boxes are written, and `date_order` is "dmy" or "mdy".

    Without right answers, `judge` names a model that chooses between the columns' answers, by the `criteria` if there
    are any. `reference` is the spec of a column that the others are held against, and is added if it is new.

    `title` and `note` are your own words for the top of the report. They stay with the batch until you give others.

    Return the `verdict` that compares the columns, the `winner`'s spec or None if nothing is settled, the `columns`'
    scores and costs, the `judge`'s checks or None, the `results`, the `notes` and the path of the `report`.
    """
    arguments = calls.validate_arguments(batch, locals(), skip=("source", "out"))

    from vlmdemo.api.batches import make_batch, make_batch_result

    settings = _get_settings()
    parsed_columns = [Column.parse(spec) for spec in arguments["columns"]]
    if not parsed_columns:
        parsed_columns = [Column(_get_engine().default_model, settings.four_bit)]
    options = calls.build_options(arguments)
    batch_run = make_batch(Path(source).expanduser(), Path(out).expanduser(), parsed_columns, options, arguments)
    check_options(options, settings)
    for note in batch_run.notes:
        log.info(note)
    with closing(batch_run.run(_get_engine(), settings)) as events:
        for _ in events:
            pass
    return make_batch_result(batch_run)


def _prepare_web_page(
    html: str | os.PathLike[str] | None, title: str, note: str, earlier: dict[Path, "WebPageFile"]
) -> "WebPageFile | None":
    """Check the arguments for a web page, and return its file. That is added to `earlier`, unless it is there."""
    if not (isinstance(html, str | os.PathLike | None) and isinstance(title, str) and isinstance(note, str)):
        raise UserError("html must be a path, and title and note must be texts.")
    if html is None:
        if title or note:
            raise UserError("title and note go with html.")
        return None

    from vlmdemo.api.web_page.destination import WebPageFile

    path = Path(html).expanduser().absolute()
    if path in earlier:
        earlier[path].check()
        earlier[path].change_foreword(title, note)
    else:
        earlier[path] = WebPageFile(path, title, note)
    return earlier[path]


def _run_once(create: Callable[[], T]) -> Callable[[], T]:
    """Cache a function's result. Unlike with `functools.cache` alone, it runs once even if threads call it together."""
    cached = cache(create)

    @wraps(cached)
    def get() -> T:
        with _setup_lock:
            return cached()

    return get


@_run_once
def _get_settings() -> Settings:
    """Load the settings, and make the models in the settings file known by their names."""
    settings = load_settings()
    if settings.found_file:  # The caller did not name this file, and may not know that it is in use.
        log.warning(describe_found_file(settings))
    use_entries(settings.entries, settings.servers_file)
    exempt_loopback(settings)
    return settings


@_run_once
def _get_engine() -> "Engine":
    from vlmdemo.engine.engine import Engine

    return Engine(_get_settings())


@_run_once
def _get_scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="vlmdemo-")


def _make_path(file: File) -> Path:
    """Return a file's path. A Pillow image is written to a temporary file first."""
    if isinstance(file, str | os.PathLike):
        return Path(file).expanduser()
    if isinstance(file, Image.Image):
        return _save_image(file)
    raise UserError(f"A file must be a path or a Pillow image, not a {type(file).__name__}.")


def _save_image(image: Image.Image) -> Path:
    """Write an image, upright, to a file that is named after its content, and return the path."""
    # Pillow reads a file's pixels on first use, which two threads must not do at once.
    with _image_lock:
        upright = ImageOps.exif_transpose(image)
        description = repr((upright.size, upright.getpalette(), upright.info)).encode()
        digest = hashlib.sha256(description + upright.tobytes()).hexdigest()
        suffix = "png" if upright.mode in _PNG_MODES else "tiff"
        path = Path(_get_scratch_folder().name) / f"image-{digest[:12]}.{suffix}"
        if not path.exists():  # Never write it again, since another thread may be reading it.
            upright.save(path, compress_level=1)
    return path
