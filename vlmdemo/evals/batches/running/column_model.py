"""What answers a column's cells: its model and options as they stand now, and the keys that follow from them."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from vlmdemo.chat.column import Column
from vlmdemo.chat.record import read_recorded_options
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import OPTIONS_BY_NAME, Options
from vlmdemo.core.settings import Server, Settings
from vlmdemo.engine.checkpoints import Checkpoint, resolve
from vlmdemo.engine.checkpoints.servers import list_models
from vlmdemo.engine.defaults import PLAIN_ANSWER_TOKENS, fill_defaults
from vlmdemo.engine.local.devices import Device
from vlmdemo.engine.local.sizes import choose_precision
from vlmdemo.evals.batches.questions import Question
from vlmdemo.evals.batches.running.keys import cell_key, keyed_options
from vlmdemo.evals.batches.storage.results import Line
from vlmdemo.media import Media


@dataclass(eq=False)
class Cell:
    question: Question
    media: Media | None
    column: Column
    problem: str  # known before any work
    key: str = ""  # stands for all that its answer depends on
    line: Line | None = None

    @property
    def page(self) -> int | None:
        return self.media.page if self.media else self.question.page


class ServedModel(NamedTuple):
    """What a server reports of the model that answers under a name."""

    identity: str
    is_listed: bool  # Some servers answer with the one model that they have, whatever name is asked for.


@dataclass(frozen=True)
class Maker:
    column: Column
    options: Options  # with the model's defaults filled in, if the model is found
    device: Device
    checkpoint: Checkpoint | None = None
    problem: str = ""  # why there is no checkpoint

    @classmethod
    def find(cls, column: Column, shared: Options, device: Device, settings: Settings) -> "Maker":
        options = column.merge_options(shared)
        try:
            checkpoint = resolve(column.model)
        except UserError as error:
            return cls(column, options, device, problem=str(error))
        return cls(column, fill_defaults(options, checkpoint, (), settings), device, checkpoint)

    def key(self, cell: Cell) -> str:
        """Return the key under which this model's answer to the cell is stored."""
        question, made = cell.question, self._key_parts()
        if question.region:
            made.append(asdict(question.region))
        if question.task:
            made.append(question.task)
        return cell_key(question.file, cell.media.digest if cell.media else None, cell.page, question.prompt, made)

    def saw_same_file(self, line: Line, cell: Cell) -> bool:
        """Tell whether a stored answer to the cell's question was given on the file as it is now."""
        if cell.media is None:
            return False
        if "sha256" in line:
            return line["sha256"] == cell.media.digest
        if self.checkpoint is None:
            return True  # The file's name is all that there is to go by.
        # Only the line's key holds the file's digest, so make that key again from the options that the line records.
        # The line has the seed and the length that were used. The key has no drawn seed, and no task's longer length.
        recorded = replace(self.options, **read_recorded_options(line))
        seeds = {recorded.seed, self.options.seed, None}
        lengths = {recorded.max_new_tokens, self.options.max_new_tokens, PLAIN_ANSWER_TOKENS}
        candidates = (replace(recorded, seed=seed, max_new_tokens=length) for seed in seeds for length in lengths)
        return any(replace(self, options=options).key(cell) == line["key"] for options in candidates)

    def fits_options(self, line: Line) -> bool:
        """Tell whether a stored answer was made with every option that is set. Those left open could be anything."""
        for name, recorded in read_recorded_options(line).items():
            wanted = getattr(self.options, name)
            is_open = wanted is None or (name == "budget" and wanted == "auto")
            had_no_effect = OPTIONS_BY_NAME[name].needs_temperature and not line["temperature"]
            if not (is_open or had_no_effect or wanted == recorded):
                return False
        return True

    def _key_parts(self) -> list[Any]:
        checkpoint, options = self.checkpoint, keyed_options(self.options)
        if checkpoint is None:
            return [self.column.model, options]
        options["budget"] = checkpoint.resolve_budget(self.options.budget, self.device.kind)
        parts = [checkpoint.id, options, choose_precision(checkpoint, self.device, self.column.four_bit)]
        if server := self.column.server:
            parts.append([server.url, server.served_as, server.api or "vllm"])  # Stored keys say vllm for none.
        return parts


def ask_served_model(server: Server) -> ServedModel | None:
    """Return what the server reports of its model, or None if it is down or lists nothing."""
    try:
        cards = list_models(server)
    except UserError:
        return None
    if not cards:
        return None
    for name in (server.served_as, f"{server.served_as}:latest"):  # Ollama lists the second for the first.
        for card in cards:
            if card["id"] == name:
                return ServedModel(_identity(card), is_listed=True)
    # Of several others, none is known to be the one that answers, and a further one must not count as a change.
    return ServedModel(_identity(cards[0]) if len(cards) == 1 else "unlisted", is_listed=False)


def _identity(card: dict[str, Any]) -> str:
    """Name the weights. vLLM gives their source as `root`, and llama.cpp their size and shape as `meta`.

    `created` is left out, since vLLM gives the time of the request there.
    """
    source = str(card.get("root") or card["id"])
    is_path = PurePosixPath(source).is_absolute() or PureWindowsPath(source).is_absolute()
    if not (is_path or card.get("meta")):
        return source
    # Results get passed around, so they do not spell out the server's folders.
    digest = hashlib.sha256(json.dumps([source, card.get("meta")], sort_keys=True).encode()).hexdigest()[:8]
    return f"{PureWindowsPath(source).name if is_path else source} ({digest})"
