"""Finds out what a model's name stands for, and downloads its files. Importing this package does not import torch.

A name may be an entry of the settings file, a local folder, or a hub id, which may also be a release in the catalog.
`resolve` turns any of them into a `Checkpoint`. The "owner" is whoever runs vlmdemo and writes its settings file.

A `Checkpoint` is an immutable value. `resolve` reads its revision once, and the job carries it. A load checks that
revision before and after, and the engine resolves the model again if its folder has changed. So an answer comes from
the weights of one revision alone.
"""

from vlmdemo.engine.checkpoints.checkpoint import Checkpoint, short_name
from vlmdemo.engine.checkpoints.registry import use_entries
from vlmdemo.engine.checkpoints.resolver import resolve, resolve_if_known

__all__ = ["Checkpoint", "resolve", "resolve_if_known", "short_name", "use_entries"]
