"""Resolves a column's model and options, and computes the keys of its cells.

A cell's *key* is a hash of everything that its answer depends on: the file, the prompt, the model and its settings.
Keys are stored with the results, and a later run finds a finished cell by its key. So the same work must give the same
key in every release. The weights' revision is not part of the key; `resume` compares that separately.

Auto once gave every task the same budget, which is the *earlier Auto*. It now gives a model that must read its default.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

from vlmdemo.chat.column import Column
from vlmdemo.chat.record import read_recorded_options
from vlmdemo.chat.searches import PlannedDevice
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import OPTIONS, OPTIONS_BY_NAME, Budget, Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import Checkpoint, resolve
from vlmdemo.engine.defaults import PLAIN_ANSWER_TOKENS, fill_defaults
from vlmdemo.engine.local.devices import Device
from vlmdemo.engine.local.sizes import choose_precision
from vlmdemo.engine.moments.plan import plan_search
from vlmdemo.engine.reading_budget import choose_task_budget
from vlmdemo.evals.batches.running.cells import Cell
from vlmdemo.evals.batches.storage.results import Line
from vlmdemo.families.grounding import has_clip
from vlmdemo.media import Clip

# Never add to these: every stored key would change. Any other option enters the key only if it is not neutral.
_OPTIONS_ALWAYS_IN_KEY = ("budget", "system", "temperature", "top_p", "seed", "max_new_tokens", "pruning")
_KEY_LENGTH = 24


@dataclass(frozen=True)
class ColumnModel:
    """The model that answers a column's cells, and its options, as they stand at the start of a run."""

    column: Column
    options: Options  # The model's defaults are filled in, if the model was found.
    device: Device
    checkpoint: Checkpoint | None = None
    problem: str = ""  # Why there is no checkpoint.

    @classmethod
    def from_column(cls, column: Column, shared_options: Options, device: Device, settings: Settings) -> "ColumnModel":
        """Look up the column's model. One that cannot be found is no error, since its stored answers still count."""
        options = column.merge_options(shared_options)
        try:
            checkpoint = resolve(column.model)
        except UserError as error:
            return cls(column, options, device, problem=str(error))
        return cls(column, fill_defaults(options, checkpoint, turns=(), settings=settings), device, checkpoint)

    def pin_earlier_auto(self) -> "ColumnModel":
        """Return the model with the budget that the earlier Auto came to, in place of Auto."""
        if self.checkpoint is None or self.options.budget != "auto":
            return self
        budget: Budget = self.checkpoint.resolve_budget("auto", self.device.kind) or "released"
        return replace(self, options=replace(self.options, budget=budget))

    def must_read(self, cell: Cell) -> bool:
        """Tell whether the cell is of a kind for which Auto has changed, whatever this column's budget."""
        return choose_task_budget(replace(self.options, budget="auto"), [cell.question.task]) != "auto"

    def compute_key(self, cell: Cell) -> str:
        """Return the key under which this model's answer to the cell is stored."""
        question = cell.question
        file_digest = cell.media.digest if cell.media else None
        input_parts = [question.file, file_digest, cell.page, question.prompt]
        input_parts += [*cell.files[1:], *cell.more_digests]
        setting_parts = self._list_setting_parts(cell)
        if question.region:
            setting_parts.append(asdict(question.region))
        if question.task:
            setting_parts.append(question.task)
        if question.is_search and self.checkpoint and isinstance(cell.media, Clip):
            # On Auto, these follow from the clip and the device. What fits a ZeroGPU call varies, so it is left out.
            plan = plan_search(cell.media, self.checkpoint, self.options, PlannedDevice(self.device.kind))
            setting_parts.append([plan.frame_count, plan.budget])
        encoded = json.dumps([input_parts, setting_parts], sort_keys=True).encode()
        return hashlib.sha256(encoded).hexdigest()[:_KEY_LENGTH]

    def has_same_file(self, line: Line, cell: Cell) -> bool:
        """Tell whether a stored answer to the cell's question was given on the file as it is now."""
        if cell.media is None:
            return False
        if "sha256" in line:
            return line["sha256"] == cell.media.digest and line.get("more_sha256", []) == cell.more_digests
        if self.checkpoint is None:
            return True  # The file's name is all that there is to go by.

        # A line from an early release has no `sha256`, but its key depends on the file's digest. So compute the key
        # again from the line's options, and see whether it matches. Two of those may differ from what went into the
        # key: the line has the seed that was drawn where the key had None, and a task's longer answer length where
        # the key had the default. So each possible seed is tried with each possible length.
        recorded = replace(self.options, **read_recorded_options(line))
        seeds = {recorded.seed, self.options.seed, None}
        lengths = {recorded.max_new_tokens, self.options.max_new_tokens, PLAIN_ANSWER_TOKENS}
        for seed, length in product(seeds, lengths):
            candidate = replace(self, options=replace(recorded, seed=seed, max_new_tokens=length))
            if candidate.compute_key(cell) == line["key"]:
                return True
        return False

    def has_same_options(self, line: Line) -> bool:
        """Tell whether a stored answer was made with this column's options. An unset option matches any value."""
        for name, recorded_value in read_recorded_options(line).items():
            value = getattr(self.options, name)
            is_left_to_model = value is None or (name == "budget" and value == "auto")
            had_no_effect = OPTIONS_BY_NAME[name].needs_temperature and not line["temperature"]
            if value != recorded_value and not is_left_to_model and not had_no_effect:
                return False
        return True

    def _list_setting_parts(self, cell: Cell) -> list[Any]:
        """Return what the column adds to a key: the model, its options, its precision and any server."""
        task = cell.question.task
        options = _select_key_options(self.options)
        if not has_clip(cell.all_media):
            options.pop("frames", None)  # It has no effect on pictures.
        checkpoint = self.checkpoint
        if checkpoint is None:
            return [self.column.model, options]
        options["budget"] = checkpoint.resolve_budget(choose_task_budget(self.options, [task]), self.device.kind)
        if "frames" in options and self.options.budget == "auto":
            options["is_auto"] = True  # Auto rises to fit the frames, whereas the same number as a budget does not.
        parts = [checkpoint.id, options, choose_precision(checkpoint, self.device, self.column.four_bit)]
        server = self.column.server
        if server:
            api = server.api or "vllm"  # The stored keys of servers that name no API say "vllm".
            parts.append([server.url, server.served_as, api])
        return parts


def _select_key_options(options: Options) -> dict[str, Any]:
    selected = {}
    for option in OPTIONS:
        value = options.get(option)
        if option.name in _OPTIONS_ALWAYS_IN_KEY or (option.changes_answer and not option.is_neutral(value)):
            selected[option.stored_name] = value
    return selected
