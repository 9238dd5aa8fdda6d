"""The example media and the manual that ship with the package."""

import hashlib
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "assets").is_dir() else _PACKAGE.parent  # in a wheel, or in a checkout
ASSETS, MANUAL = _ROOT / "assets", _ROOT / "docs"
FOLDER = ASSETS / "examples"


@cache
def bundled_digests() -> frozenset[str]:
    return frozenset(hashlib.sha256(path.read_bytes()).hexdigest() for path in FOLDER.iterdir() if path.is_file())
