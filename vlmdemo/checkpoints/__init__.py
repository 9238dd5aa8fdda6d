"""What a model id stands for: a local folder, a copy in the hub's cache, or a catalog row. No torch here."""

from vlmdemo.checkpoints.resolve import Checkpoint, find_nearby, resolve, short_name

__all__ = ["Checkpoint", "find_nearby", "resolve", "short_name"]
