"""The example media and the manual that ship with the package."""

import hashlib
from functools import cache
from pathlib import Path

_IN_WHEEL = Path(__file__).parent / "examples"
FOLDER = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[1] / "assets" / "examples"
MANUAL = _IN_WHEEL.with_name("manual") if _IN_WHEEL.is_dir() else Path(__file__).parents[1] / "docs"


@cache
def bundled_digests() -> frozenset[str]:
    return frozenset(hashlib.sha256(path.read_bytes()).hexdigest() for path in FOLDER.iterdir() if path.is_file())
