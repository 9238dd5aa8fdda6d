"""Tells a model's licence from the catalog, or else from its card on this machine. It never uses the network."""

from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub

from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import hub
from vlmdemo.engine.checkpoints.resolver import is_folder
from vlmdemo.families.catalog import Release

_MAX_CARD_BYTES = 2**20
_MAX_NAME_LENGTH = 80


class Licence(NamedTuple):
    name: str  # One from a card says so. It is the card's own text, and must be escaped.
    commercial: bool | None  # Whether it allows commercial use. A card is only ever trusted to forbid that.

    @classmethod
    def from_release(cls, release: Release) -> "Licence":
        return cls(release.licence, release.commercial)

    @property
    def terms(self) -> str:
        """The licence, as a list of models shows it."""
        return f"{self.name}, non-commercial" if self.commercial is False else self.name


def read_card_licence(repo: hub.Repo) -> Licence | None:
    """Return the licence in the card of a local folder or a cached hub model, or None if none can be read."""
    folder = _find_model_folder(repo)
    metadata = _read_metadata(folder / hub.CARD_FILE) if folder else {}
    name = _format_name(metadata.get("license"))
    if name.lower() == "other":
        name = _format_name(metadata.get("license_name")) or name
    if name.lower() in ("", "unknown"):
        return None
    is_non_commercial = "cc-by-nc" in name.lower()
    return Licence(f"{name} (from its model card)", commercial=False if is_non_commercial else None)


def _find_model_folder(repo: hub.Repo) -> Path | None:
    if is_folder(repo.id):
        return Path(repo.id).expanduser()
    try:
        return hub.find_snapshot(repo, [hub.CARD_FILE])
    except UserError:
        return None


def _read_metadata(card: Path) -> dict[str, object]:
    """Return a card's YAML block, which is empty if the card is missing or broken."""
    try:
        # A saved conversation may name any folder, and only a model's README is ours to quote.
        is_model_card = card.is_file() and card.with_name("config.json").exists()
        if not is_model_card or card.stat().st_size > _MAX_CARD_BYTES:
            return {}
        return huggingface_hub.metadata_load(card) or {}
    except Exception:  # Bad YAML raises errors of many kinds, and none of them is worth a report.
        return {}


def _format_name(value: object) -> str:
    """Return a card's value, which is a name or a list of names, as one short line. Anything else gives ""."""
    names: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        return ""
    line = " ".join(", ".join(names).split())
    return line if line.isprintable() and len(line) <= _MAX_NAME_LENGTH else ""
