"""The functions of `vlmdemo.__all__`. They read the settings that the commands do, once, on first use."""

import hashlib
import logging
import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from PIL import Image, ImageOps

from vlmdemo.api import calls
from vlmdemo.api.lines import make_answer_line
from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.core.proxies import exempt_loopback
from vlmdemo.core.settings import Settings, describe_found_file, load_settings
from vlmdemo.engine.checkpoints import resolve, use_entries
from vlmdemo.engine.checkpoints.registry import list_added_names
from vlmdemo.engine.gpu_probe import guess_device_kind
from vlmdemo.engine.job import check_options
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY
from vlmdemo.families.request import Turn
from vlmdemo.media import parse_region

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine

File = str | os.PathLike[str] | Image.Image
Fields = str | Sequence[str] | dict[str, Any]  # names, or a JSON Schema
Numbers = Sequence[float] | str | None

T = TypeVar("T")

_writing, _making = threading.Lock(), threading.RLock()


def _once(make: Callable[[], T]) -> Callable[[], T]:
    """Also when several threads ask at the same time."""
    made = cache(make)

    @wraps(made)
    def get() -> T:
        with _making:
            return made()

    return get


def models() -> list[dict[str, Any]]:
    """The models on offer, with their sizes, licences and whether they fit this machine."""
    from vlmdemo.engine.offers import describe_model, list_offered_models

    settings = _get_settings()
    names = list_offered_models(settings) + list_added_names()
    return [asdict(describe_model(resolve(name), _get_engine().pool, settings)) for name in names]


def inspect(
    file: File,
    *,
    model: str | None = None,
    budget: int | str = "auto",
    pages: str = "",
    region: Numbers = None,
    span: Numbers = None,
    trim: bool = False,
) -> list[dict[str, Any]]:
    """How a model, or else one of each family, cuts up each page of a file. No weights are needed."""
    given, settings, path = dict(locals()), _get_settings(), _path(file)
    chosen = ONE_OF_EACH_FAMILY if model is None else [str(model)]
    lines = calls.layouts(path, chosen, given, settings, guess_device_kind(settings.device))
    return [{"file": str(path)} | line for line in lines]


class Chat:
    """A conversation with one model, which is this machine's default unless it is named."""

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
    ) -> None:
        options, settings = calls.options_of(locals()), _get_settings()  # which also makes the listed names known
        model = _get_engine().default_model if model is None else resolve(str(model)).id
        self._conversation = Conversation([Column(model, settings.four_bit if four_bit is None else four_bit)], options)
        self._conversation.client, self._options = str(id(self)), options
        self._open: weakref.ref[Generator[str, None, None]] | None = None  # weak, so that leaving its loop closes it

    @property
    def answers(self) -> list[dict[str, Any]]:
        """All so far, as `ask` returns them."""
        return [make_answer_line(each) for each in self._conversation.threads[0] if each.answer.finish]

    def ask(
        self,
        prompt: str,
        *files: File,
        task: str | None = None,
        pages: str = "",
        region: Numbers = None,
        span: Numbers = None,
        trim: bool | None = None,
        closer: bool | None = None,
    ) -> dict[str, Any]:
        """The answer, with its `text`, its `marks` and its figures. `trim` and `closer` hold for this one alone."""
        for _ in self.stream(
            prompt, *files, task=task, pages=pages, region=region, span=span, trim=trim, closer=closer
        ):
            pass
        return make_answer_line(self._conversation.threads[0][-1])

    def stream(
        self,
        prompt: str,
        *files: File,
        task: str | None = None,
        pages: str = "",
        region: Numbers = None,
        span: Numbers = None,
        trim: bool | None = None,
        closer: bool | None = None,
    ) -> Iterator[str]:
        """The answer's text, piece by piece. Dropping it stops the model, and what has come so far is kept."""

        def pieces() -> Generator[str, None, None]:
            switches = {name: on for name, on in (("trim", trim), ("closer", closer)) if on is not None}
            options, paths = replace(self._options, **calls.typed(Options, **switches)), list(map(_path, files))
            question = calls.question(prompt, paths, _get_settings(), pages, task, parse_region(region, span))
            if earlier := self._open and self._open():  # a half-read answer ends before the next question
                earlier.close()
            self._open, self._conversation.shared = own, options
            yield from self._answer(question)

        stream = pieces()
        own = weakref.ref(stream)
        return stream

    def _answer(self, question: Turn) -> Generator[str, None, None]:
        self._conversation.ask(question)
        exchange, given = self._conversation.threads[0][-1], 0
        try:
            with closing(self._conversation.run(_get_engine())) as steps:
                for _ in steps:
                    if piece := exchange.answer.text[given:]:
                        given += len(piece)
                        yield piece
        finally:
            if exchange.error or not exchange.answer.tokens:
                self._conversation.undo()
        if exchange.error:
            raise UserError(exchange.error)


def side_by_side(
    prompt: str,
    *files: File,
    columns: Sequence[str],
    task: str | None = None,
    pages: str = "",
    system: str = "",
    max_new_tokens: int | None = None,
    budget: int | str = "auto",
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    presence_penalty: float | None = None,
    seed: int | None = None,
    pruning: float = 0.0,
    region: Numbers = None,
    span: Numbers = None,
    trim: bool = False,
    closer: bool = False,
    fields: Fields = "",
) -> list[dict[str, Any]]:
    """One question put to several columns, each written `ID,4bit,budget=N`. One that fails has `error`."""
    options = calls.options_of(locals())
    if isinstance(columns, str) or not columns:
        raise UserError('columns must be a list, such as ["owner/name", "owner/name,4bit"].')
    conversation = Conversation(map(Column.parse, columns), options)
    conversation.client = str(id(conversation))
    question = calls.question(prompt, list(map(_path, files)), _get_settings(), pages, task, parse_region(region, span))
    return deque(calls.stream_answers(_get_engine(), conversation, question), maxlen=1).pop()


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
    sweep: bool = False,
    system: str = "",
    max_new_tokens: int | None = None,
    budget: int | str = "auto",
) -> dict[str, Any]:
    """Run or resume a batch on a folder or a table. Has its `verdict`, `columns`, `results`, `notes` and `report`."""
    from vlmdemo.api.batches import make_batch, standing_line
    from vlmdemo.evals.batches.reporting.verdict import build_verdict
    from vlmdemo.evals.batches.storage.results import REPORT_HTML

    given, settings = calls.typed(batch, **locals()), _get_settings()
    parsed = list(map(Column.parse, given["columns"])) or [Column(_get_engine().default_model, settings.four_bit)]
    made = make_batch(Path(source).expanduser(), Path(out).expanduser(), parsed, calls.options_of(given), given)
    check_options(made.options, settings)
    for note in made.notes:
        logging.getLogger("vlmdemo").info(note)
    with closing(made.run(_get_engine(), settings)) as events:
        deque(events, maxlen=0)
    standings = made.standings
    summary = {"verdict": build_verdict(standings), "columns": list(map(standing_line, standings))}
    return summary | {"results": made.lines, "notes": made.notes, "report": str(made.out / REPORT_HTML)}


@_once
def _get_settings() -> Settings:
    settings = load_settings()
    if settings.found_file:
        logging.getLogger("vlmdemo").warning(describe_found_file(settings))
    use_entries(settings.entries, settings.servers_file)
    exempt_loopback(settings)
    return settings


@_once
def _get_engine() -> "Engine":
    from vlmdemo.engine.engine import Engine

    return Engine(_get_settings())


@_once
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="vlmdemo-")


def _path(file: File) -> Path:
    if isinstance(file, str | os.PathLike):
        return Path(file).expanduser()
    if not isinstance(file, Image.Image):
        raise UserError(f"A file must be a path or a Pillow image, not a {type(file).__name__}.")
    # Pillow reads a file's pixels on first use, which two threads must not do at once.
    with _writing:
        image = ImageOps.exif_transpose(file)
        name = hashlib.sha256(repr((image.size, image.getpalette(), image.info)).encode() + image.tobytes()).hexdigest()
        kind = "png" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "tiff"
        if not (path := Path(_scratch().name) / f"image-{name[:12]}.{kind}").exists():  # another thread may be reading
            image.save(path, compress_level=1)
    return path
