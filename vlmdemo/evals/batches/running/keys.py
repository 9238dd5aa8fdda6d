"""The key by which a batch knows a finished cell. Keys are stored, so the same work must always give the same one."""

import hashlib
import json
from typing import Any

from vlmdemo.core.options import OPTIONS, Options

# Never add to these: every stored key would change. A later option enters the key only where it has an effect.
_ALWAYS_IN_KEY = ("budget", "system", "temperature", "top_p", "seed", "max_new_tokens", "pruning")


def keyed_options(options: Options) -> dict[str, Any]:
    """`options` have their defaults filled in."""
    return {
        option.stored_name: options.get(option)
        for option in OPTIONS
        if option.name in _ALWAYS_IN_KEY or not option.is_neutral(options.get(option))
    }


def cell_key(file: str, digest: str | None, page: int | None, prompt: str, made: list[Any]) -> str:
    """`made` is the model, its options, its precision and any server."""
    return hashlib.sha256(json.dumps([[file, digest, page, prompt], made], sort_keys=True).encode()).hexdigest()[:24]
