"""A chat or a comparison as one file: a ZIP of `conversation.json` and the media, byte for byte.

The classes here are the format. They must go on reading every released version. Version 1 has no top-k, no presence
penalty, no options left to the model and no `options` in `made`.
"""

import base64
import json
import shutil
import sys
import zipfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import IO, Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from vlmdemo.answer import Answer, Finish, Started, Token
from vlmdemo.catalog import RELEASES
from vlmdemo.checkpoints import Checkpoint
from vlmdemo.compare.column import Column
from vlmdemo.compare.provenance import provenance
from vlmdemo.conversation import TASKS, Budget, Options, Request, Turn
from vlmdemo.errors import UserError, first_line
from vlmdemo.exchange import Exchange, history
from vlmdemo.media import Media, open_media, parse_pages, show_pages
from vlmdemo.settings import Settings

VERSION, SUFFIX = 2, ".vlmdemo"
_INDEX = "conversation.json"
_MOST_GROWTH = 200  # from the file's size to its content's; more is no conversation

Kind = Literal["chat", "comparison"]
Positive = Annotated[int, Field(gt=0)]


@dataclass
class Saved:
    kind: Kind
    columns: list[Column]  # a chat has one
    threads: list[list[Exchange]]
    shared: Options


class _File(BaseModel):
    name: str
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    page: Positive | None = None


class _Options(BaseModel):
    budget: Positive | Literal["auto", "released"]
    system: str
    temperature: float | None
    top_p: float | None
    seed: int | None
    max_new_tokens: int | None
    pruning: float
    top_k: int | None = None
    presence_penalty: float | None = None


class _Made(BaseModel):
    model: str
    source: str | None = None
    revision: str | None
    precision: str
    device: str
    budget: Positive | Literal["released"]
    seed: int | None
    versions: dict[str, str]
    family: str  # by its first model type
    weights_bytes: int
    prompt_tokens: int
    visual_tokens: int
    reused_tokens: int
    reasoning_open: bool
    notes: tuple[str, ...]
    prompt: str
    kept: list[str | None]  # base64
    answer_tokens: int | None = None
    options: _Options | None = None  # with the defaults filled in


class _Asked(BaseModel):
    model: str
    four_bit: bool
    options: _Options


class _Exchange(BaseModel):
    question: str
    task: str | None
    media: list[_File]
    asked: _Asked | None
    made: _Made | None
    text: str  # for other readers; the tokens hold it too
    tokens: list[tuple[Annotated[int, Field(ge=0)] | None, str, float, float, tuple[tuple[str, float], ...]]]
    finish: Finish | None  # None: not asked yet, in a column that was added later
    error: str


class _Column(BaseModel):
    model: str
    four_bit: bool
    budget: Budget | None
    temperature: float | None
    top_p: float | None
    seed: int | None
    pruning: float | None
    top_k: int | None = None
    presence_penalty: float | None = None
    exchanges: list[_Exchange]


class _Conversation(BaseModel):
    version: int
    kind: Kind
    shared: _Options
    columns: list[_Column] = Field(min_length=1, max_length=4)


def write(saved: Saved, file: IO[bytes]) -> None:
    columns = [
        asdict(column) | {"exchanges": [_exchange(each) for each in thread]}
        for column, thread in zip(saved.columns, saved.threads, strict=True)
    ]
    content = {"version": VERSION, "kind": saved.kind, "shared": asdict(saved.shared), "columns": columns}
    media = {item.digest: item for thread in saved.threads for each in thread for item in each.question.media}
    with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
        checked = _Conversation.model_validate(
            json.loads(json.dumps(content, ensure_ascii=False).encode(errors="replace"))
        )
        archive.writestr(_INDEX, checked.model_dump_json(), zipfile.ZIP_DEFLATED)
        for digest, item in media.items():
            if not item.path.exists():
                raise UserError(f"{item.path.name} is no longer on the server, so the conversation cannot be saved.")
            archive.write(item.path, f"media/{digest}")


def _exchange(exchange: Exchange) -> dict[str, Any]:
    question, request, answer, made = exchange.question, exchange.request, exchange.answer, None
    if (started := answer.started) and exchange.family:
        kept = [mask and base64.b64encode(mask).decode() for mask in started.kept]
        made = asdict(started) | provenance(exchange) | {"kept": kept, "family": exchange.family.model_types[0]}
    return {
        "question": question.text,
        "task": question.task,
        "media": [
            {"name": item.path.name, "sha256": item.digest, "page": getattr(item, "page", None)}
            for item in question.media
        ],
        "asked": request and {"model": request.model, "four_bit": request.four_bit, "options": asdict(request.options)},
        "made": made,
        "text": answer.text,
        "tokens": [(each.id, each.text, each.seconds, each.probability, each.runners_up) for each in answer.tokens],
        "finish": answer.finish or (request and "stopped"),
        "error": exchange.error,
    }


def read(path: Path, folder: Path, settings: Settings, find: Callable[[str], Checkpoint | None]) -> Saved:
    """The media are unpacked into `folder`. `find` gives a model's checkpoint, if it is known here."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > _MOST_GROWTH * path.stat().st_size:
                raise ValueError("it unpacks to an unlikely size")
            content = json.loads(archive.read(_INDEX))
            if content["version"] > VERSION:
                raise UserError(f"{path.name} was saved by a newer vlmdemo (format {content['version']}). Upgrade.")
            stored = _Conversation.model_validate(content)
            unpacker = _Unpacker(archive, stored, folder, settings)
            threads = [_thread(column.exchanges, unpacker, find) for column in stored.columns]
            if len({len(thread) for thread in threads}) > 1:
                raise ValueError("its columns differ in length")
    except FileNotFoundError:
        raise UserError(f"{path.name}: no such file. Check the path.") from None
    except UserError:
        raise
    except Exception as error:
        cause = first_line(error)
        if isinstance(error, ValidationError):
            cause = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
        raise UserError(f"{path.name} is not a saved conversation, or is damaged ({cause}). Save it again.") from error
    columns = [Column(**column.model_dump(exclude={"exchanges"})) for column in stored.columns]
    return Saved(stored.kind, columns, threads, Options(**stored.shared.model_dump()))


class _Unpacker:
    def __init__(self, archive: zipfile.ZipFile, stored: _Conversation, folder: Path, settings: Settings) -> None:
        self._archive, self._folder, self._settings = archive, folder, settings
        self._unpacked: dict[Path, list[Media]] = {}
        self._pages: defaultdict[str, list[int]] = defaultdict(list)
        for file in (file for column in stored.columns for each in column.exchanges for file in each.media):
            self._pages[file.sha256] += [file.page] if file.page else []

    def __call__(self, file: _File) -> Media:
        name = PureWindowsPath(file.name).name  # which knows both kinds of slash
        path = self._folder / file.sha256[:16] / (name if name.strip(".") else "file")
        if path not in self._unpacked:
            path.parent.mkdir(parents=True, exist_ok=True)
            if self._archive.getinfo(f"media/{file.sha256}").file_size > self._settings.max_file_mb * 1e6:
                raise UserError(f"{name}, in this conversation, is over the limit on files. Raise VLMDEMO_MAX_FILE_MB.")
            with self._archive.open(f"media/{file.sha256}") as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy)
            # Only the pages that were asked about: the document may have more than the limit.
            pages = parse_pages(show_pages(self._pages[file.sha256]))
            self._unpacked[path] = open_media(path, replace(self._settings, max_pages=sys.maxsize), pages)
        (item,) = (each for each in self._unpacked[path] if getattr(each, "page", None) == file.page)
        if item.digest != file.sha256:
            raise ValueError(f"{name} has changed")
        return item


def _thread(stored: Sequence[_Exchange], unpack: _Unpacker, find: Callable[[str], Checkpoint | None]) -> list[Exchange]:
    thread: list[Exchange] = []
    for each in stored:
        if each.task is not None and each.task not in TASKS:
            raise ValueError(f"it has the unknown task {each.task!r}")
        question = Turn("user", each.question, tuple(map(unpack, each.media)), each.task)
        answer = Answer(tokens=[Token(*token) for token in each.tokens], finish=each.finish)
        exchange = Exchange(question, answer, each.error)
        if asked := each.asked:
            options = Options(**asked.options.model_dump())
            exchange.request = Request(asked.model, (*history(thread), question), options, asked.four_bit)
        if asked and (made := each.made):
            answer.started = Started(
                **made.model_dump(exclude={"budget", "versions", "family", "kept", "options"}),
                options=Options(**(made.options or asked.options).model_dump()),
                budget=None if made.budget == "released" else made.budget,
                versions=tuple(made.versions.items()),
                kept=tuple(base64.b64decode(mask) if mask else None for mask in made.kept),
            )
            exchange.lay_out(find(made.model) or _relative(made))
        thread.append(exchange)
    return thread


def _relative(made: _Made) -> Checkpoint:
    """For a model that is not here. Any of its family reads its marks right."""
    release = next(each for each in RELEASES if made.family in each.family.model_types)
    return replace(Checkpoint.of(release), id=made.model)
