"""What is installed, and whether the hub can be used. None of this needs a working torch."""

import os
import platform
import shutil
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from vlmdemo import __version__
from vlmdemo.core.errors import first_line
from vlmdemo.core.units import show_bytes

_NEEDED = ("torch", "torchvision", "transformers", "accelerate", "bitsandbytes", "huggingface_hub", "pillow", "av")
_OPTIONAL = ("peft", "gradio")  # for adapters, and for the page
_HUB_TIMEOUT_S = 3


def versions() -> tuple[bool, str]:
    found = {name: _version(name) for name in (*_NEEDED, *_OPTIONAL)}
    listed = ", ".join(f"{name} {number or 'missing'}" for name, number in found.items())
    detail = f"vlmdemo {__version__}, Python {platform.python_version()}, {listed}, on {platform.platform()}"
    try:
        import_module("torchvision")  # which fails beside a torch that it was not built for
    except Exception as error:
        return (
            False,
            f"{detail}. They cannot be imported ({first_line(error)}): install torch and torchvision together.",
        )
    return all(found[name] for name in _NEEDED), detail


def hub() -> tuple[bool, str]:
    """Being offline is no failure: models that are here still run."""
    cache = Path(constants.HF_HUB_CACHE)
    existing = next(folder for folder in (cache, *cache.absolute().parents) if folder.exists())
    place = str(cache).replace(str(Path.home()), "~", 1)
    signed = "signed in" if huggingface_hub.get_token() else "not signed in"
    detail = f"{_reach()}; {signed}; {show_bytes(shutil.disk_usage(existing).free)} of disk free for {place}"
    if existing.is_dir() and (os.access(existing, os.W_OK) or constants.HF_HUB_OFFLINE):
        return True, detail
    return False, f"{detail}, which cannot be written to. Set HF_HOME to a folder that can."


def _reach() -> str:
    if constants.HF_HUB_OFFLINE:
        return "not asked, since HF_HUB_OFFLINE is set"
    try:
        huggingface_hub.get_session().head(constants.ENDPOINT, timeout=_HUB_TIMEOUT_S)
    except Exception as error:  # by its class alone, as its text may hold a proxy's password
        return f"not reachable ({type(error).__name__}), so only downloaded models will run"
    return "reachable"


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None
