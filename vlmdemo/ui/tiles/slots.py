"""The slots of the Tiles tab, each of which holds one model, and the controls that change them."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from itertools import count

from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import resolve, short_name
from vlmdemo.engine.checkpoints.registry import find_entry
from vlmdemo.engine.checkpoints.resolver import parse_model_id
from vlmdemo.families.catalog import FAMILIES, ONE_OF_EACH_FAMILY
from vlmdemo.families.other.layout import UnknownGeometry
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.parts.panel.panel import render_select
from vlmdemo.ui.widgets import render_problem

MAX_SLOTS = 8

_SERVER_ADDRESS = re.compile(r"https?://.*|(?:localhost|[\w-]+(?:\.[\w-]+)+):\d+(?:/.*)?", re.IGNORECASE)


@dataclass
class Slot:
    """One place in the lineup."""

    model: str
    # The family whose models take this slot when the chat chooses one. It is empty if the visitor chose.
    follows: str = ""


class Slots:
    """One visitor's slots. They start with a model of each family."""

    def __init__(self) -> None:
        self._keys = map(str, count(1))
        self._chat_model = ""
        self._refused_name = ""
        self._problem = ""
        # A control names its slot by a key and not by its place, which another page may have changed.
        self.by_key = {
            next(self._keys): Slot(model, follows=family.name)
            for family, model in zip(FAMILIES, ONE_OF_EACH_FAMILY, strict=True)
        }

    @property
    def models(self) -> list[str]:
        return [slot.model for slot in self.by_key.values()]

    def follow_chat(self, model: str, picker: ModelPicker) -> None:
        """Give the chat's model a slot when it changes: its family's, unless the visitor filled that, or a new one."""
        if model == self._chat_model:
            return
        self._chat_model = model
        if model in self.models:
            return
        with suppress(UserError):  # The Chat tab says what is wrong with its own model.
            family = picker.resolve_to_inspect(model).family.name
            key = next((key for key, slot in self.by_key.items() if slot.follows == family), None)
            if key or len(self.by_key) < MAX_SLOTS:
                self.by_key[key or next(self._keys)] = Slot(model, follows=family)

    def apply_pick(self, control: str, value: str, picker: ModelPicker) -> None:
        """Apply the use of a control from `render_header` or `render_adder`."""
        self._refused_name = self._problem = ""
        action, _, key = control.partition(" ")
        if action == "add":
            try:
                self._add(value, picker)
            except UserError as error:
                self._refused_name, self._problem = value, str(error)
        elif action == "model" and key in self.by_key:
            self.by_key[key] = Slot(value)  # Whether the visitor may see it is checked each time that it is drawn.
        elif action == "remove" and len(self.by_key) > 1:
            self.by_key.pop(key, None)

    def render_header(self, key: str, offered_models: list[str]) -> tuple[str, str]:
        """Return the HTML of a slot's menu of models, and that of its button to remove it. The last slot has none."""
        model = self.by_key[key].model
        place = list(self.by_key).index(key) + 1
        menu = render_select(f"model {key}", f"Model {place}", _name_models([*offered_models, model]), model)
        if len(self.by_key) == 1:
            return menu, ""
        label = escape(f"Remove {short_name(model)}")
        attributes = f'data-pick="remove {key}" aria-label="{label}" title="{label}"'
        return menu, f'<button type="button" class="remove" {attributes}>×</button>'

    def render_adder(self, offered_models: list[str], can_type: bool) -> str:
        """Return the controls that add a slot, with the reason why the last model was refused."""
        remedy = self._render_remedy() if can_type else ""
        if len(self.by_key) >= MAX_SLOTS:
            return f'<p class="hint">Up to {MAX_SLOTS} models are shown. Remove one to add another.</p>{remedy}'
        other_models = [model for model in offered_models if model not in self.models]
        options = {"": "Add a model…"} | _name_models(other_models)
        html = render_select("add", "Add a model", options, chosen="", opens_first=True)
        if can_type:
            html += (
                '<form data-submit="add"><input aria-label="Hub id or folder to add" '
                f'placeholder="Or a hub id or a folder" value="{escape(self._refused_name)}" required>'
                '<button class="plain">Add</button></form>'
            )
        problem = render_problem(self._problem) if self._problem else ""
        return f'<div class="adder">{html}{problem}</div>{remedy}'

    def _render_remedy(self) -> str:
        """Return how the owner can get the tiles of the served models whose processors are unknown, if any are."""
        names = [short_name(model) for model in self.models if _is_served_without_processor(model)]
        if not names:
            return ""
        return (
            f'<p class="hint">The tiles of {escape(", ".join(names))} are unknown, since a server does not tell them. '
            "To see a model’s tiles, add its hub id here, or give that id as <code>like</code> in the settings file. "
            "Its processor is then fetched from the hub, without the weights.</p>"
        )

    def _add(self, name: str, picker: ModelPicker) -> None:
        if picker.is_menu_open and _SERVER_ADDRESS.fullmatch(parse_model_id(name)):
            raise UserError(
                "That is a server’s address. Type it into the model selector in Chat, "
                "and its models will be in the menu here."
            )
        model = picker.resolve_to_inspect(name).id
        if model in self.models:
            raise UserError(f"{short_name(model)} is shown already.")
        if len(self.by_key) < MAX_SLOTS:
            self.by_key[next(self._keys)] = Slot(model)


def _is_served_without_processor(model: str) -> bool:
    entry = find_entry(model)
    if entry is None or entry.server is None:
        return False
    try:
        return type(resolve(model).geometry) is UnknownGeometry  # Its subclasses are measured or estimated.
    except UserError:  # Its card shows the error.
        return False


def _name_models(models: list[str]) -> dict[str, str]:
    """Return each model's short name by its id. Models that share one keep their whole ids."""
    short_names = {model: short_name(model) for model in models}
    name_counts = Counter(short_names.values())
    return {model: name if name_counts[name] == 1 else model for model, name in short_names.items()}
