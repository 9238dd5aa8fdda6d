"""Judges a path by its text alone.

Windows contacts a network path's host, and offers it the user's credentials, as soon as the path is resolved or looked
for. So a path from someone else is judged here before the file system sees it.
"""

import os
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

# Two slashes begin a host's name or a device's. The other prefix leads to the same places through the kernel's names.
_NETWORK_PREFIXES = ("\\\\", "\\??\\")


def is_network_path(text: str) -> bool:
    """Return whether Windows would take this for a path on another machine, or for a device."""
    spellings = (text.replace("/", "\\"), str(PureWindowsPath(text)))  # pathlib drops the parts that are only a dot.
    return any(spelling.startswith(_NETWORK_PREFIXES) for spelling in spellings)


def resolve_inside(untrusted_path: object, folders: Iterable[Path]) -> Path | None:
    """Return the resolved path if it lies in one of these folders, both as written and with its links followed."""
    if not isinstance(untrusted_path, str):
        return None
    try:
        written_path = Path(os.path.normpath(untrusted_path))
        for folder in folders:
            real_folder = folder.resolve()
            if written_path.is_relative_to(folder) or written_path.is_relative_to(real_folder):
                real_path = written_path.resolve()
                return real_path if real_path.is_relative_to(real_folder) else None
    except (OSError, ValueError):
        pass
    return None
