"""What a model id stands for: the owner's entry, a folder, a copy in the hub's cache, or a catalog row. No torch."""

from vlmdemo.engine.checkpoints.checkpoint import Checkpoint, short_name
from vlmdemo.engine.checkpoints.registry import use_entries
from vlmdemo.engine.checkpoints.resolver import resolve, resolve_if_known

__all__ = ["Checkpoint", "resolve", "resolve_if_known", "short_name", "use_entries"]
