"""The example media and the manual that ship with the package."""

import hashlib
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel has the assets and the manual inside the package, and a checkout beside it.
_ROOT = _PACKAGE if (_PACKAGE / "assets").is_dir() else _PACKAGE.parent
ASSETS = _ROOT / "assets"
MANUAL = _ROOT / "docs"
EXAMPLES_FOLDER = ASSETS / "examples"


@cache
def hash_example_files() -> frozenset[str]:
    """Return the SHA-256 of each example file. These are public, so all visitors may share what is cached for them."""
    return frozenset(
        hashlib.sha256(path.read_bytes()).hexdigest() for path in EXAMPLES_FOLDER.iterdir() if path.is_file()
    )
