"""The functions of `vlmdemo.__all__`. They read the settings that the commands do, once, on first use."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageOps

from vlmdemo.api import calls
from vlmdemo.api.lines import answer_line
from vlmdemo.catalog import ONE_OF_EACH_FAMILY
from vlmdemo.checkpoints import resolve, use_entries
from vlmdemo.compare.column import Column
from vlmdemo.conversation import Request
from vlmdemo.engine.device_kind import guess_device_kind
from vlmdemo.errors import UserError
from vlmdemo.exchange import Exchange, history
from vlmdemo.proxies import exempt_loopback
from vlmdemo.settings import Settings, load_settings

if TYPE_CHECKING:
    from vlmdemo.engine.engine import Engine

File = str | os.PathLike[str] | Image.Image


def models() -> list[dict[str, Any]]:
    """The models on offer, with their sizes, licences and whether they fit this machine."""
    from vlmdemo.engine.offers import offer, on_offer

    return [asdict(offer(resolve(model), _engine().pool, _settings())) for model in on_offer(_settings())]


def inspect(
    file: File, *, model: str | None = None, budget: int | str = "auto", pages: str = ""
) -> list[dict[str, Any]]:
    """How a model, or else one of each family, cuts up each page of a file. No weights are needed."""
    settings, path = _settings(), _path(file)
    chosen = ONE_OF_EACH_FAMILY if model is None else [str(model)]
    lines = calls.layouts(path, chosen, budget, pages, settings, guess_device_kind(settings.device))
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
    ) -> None:
        sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "presence_penalty": presence_penalty}
        self._options = calls.options_of(budget, system=system, seed=seed, max_new_tokens=max_new_tokens, **sampling)
        self._model = _engine().default_model if model is None else resolve(str(model)).id
        self._four_bit = _settings().four_bit if four_bit is None else four_bit
        self._exchanges: list[Exchange] = []

    @property
    def answers(self) -> list[dict[str, Any]]:
        """All so far, as `ask` returns them."""
        return [answer_line(each) for each in self._exchanges]

    def ask(self, prompt: str, *files: File, task: str | None = None, pages: str = "") -> dict[str, Any]:
        """The answer, with its `text`, its `marks` and its figures."""
        for _ in self.stream(prompt, *files, task=task, pages=pages):
            pass
        return answer_line(self._exchanges[-1])

    def stream(self, prompt: str, *files: File, task: str | None = None, pages: str = "") -> Iterator[str]:
        """The answer's text, piece by piece. Leaving the loop stops the model, and what has come so far is kept."""
        question = calls.question(prompt, [_path(file) for file in files], _settings(), pages, task)
        request = Request(self._model, (*history(self._exchanges), question), self._options, self._four_bit)
        exchange, given = Exchange(question, request=request), ""
        try:
            with closing(calls.answering(exchange, _engine().answer(request))) as steps:
                for _ in steps:
                    if piece := exchange.answer.text[len(given) :]:
                        given += piece
                        yield piece
        finally:
            if exchange.answer.tokens and not exchange.error:
                self._exchanges.append(exchange)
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
) -> list[dict[str, Any]]:
    """One question put to several columns, each written `ID,4bit,budget=N`. One that fails has `error`."""
    if isinstance(columns, str) or not columns:
        raise UserError('columns must be a list, such as ["owner/name", "owner/name,4bit"].')
    parsed = [Column.parse(each) for each in columns]
    options = calls.options_of("auto", system=system, max_new_tokens=max_new_tokens)
    question = calls.question(prompt, [_path(file) for file in files], _settings(), pages, task)
    lines: list[dict[str, Any]] = []
    for lines in calls.compared(_engine(), parsed, [question], options, ""):  # noqa: B007 (the last is wanted)
        pass
    return lines


@cache
def _settings() -> Settings:
    settings = load_settings()
    use_entries(settings.entries)
    exempt_loopback(settings)
    return settings


@cache
def _engine() -> "Engine":
    from vlmdemo.engine.engine import Engine

    return Engine(_settings())


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="vlmdemo-")


def _path(file: File) -> Path:
    if isinstance(file, str | os.PathLike):
        return Path(file).expanduser()
    if not isinstance(file, Image.Image):
        raise UserError(f"A file must be a path or a Pillow image, not a {type(file).__name__}.")
    image = ImageOps.exif_transpose(file)
    name = hashlib.sha256(repr((image.size, image.getpalette(), image.info)).encode() + image.tobytes()).hexdigest()
    kind = "png" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "tiff"
    image.save(path := Path(_scratch().name) / f"image-{name[:12]}.{kind}", compress_level=1)
    return path
