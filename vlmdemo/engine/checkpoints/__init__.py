"""What a model id stands for: the owner's entry, a folder, a copy in the hub's cache, or a catalog row. No torch."""

from vlmdemo.engine.checkpoints.checkpoint import Checkpoint, short_name
from vlmdemo.engine.checkpoints.listing import use_entries
from vlmdemo.engine.checkpoints.resolve import find_nearby, resolve

__all__ = ["Checkpoint", "find_nearby", "resolve", "short_name", "use_entries"]
