"""Checks of what is installed, and of whether the Hugging Face hub can be used. None needs a working torch."""

import os
import platform
import shutil
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from vlmdemo import __version__
from vlmdemo.cli.doctor.check import Finding
from vlmdemo.core.errors import first_line
from vlmdemo.core.units import format_bytes

_REQUIRED = ("torch", "torchvision", "transformers", "accelerate", "bitsandbytes", "huggingface_hub", "pillow", "av")
_OPTIONAL = ("peft", "gradio")  # Only adapters need the first, and only the page the second.
_HUB_TIMEOUT_S = 3


def check_versions() -> Finding:
    """List the main libraries' versions. The check fails if one is missing, or torch or torchvision is broken."""
    versions = {name: _find_version(name) for name in (*_REQUIRED, *_OPTIONAL)}
    libraries = ", ".join(f"{name} {number or 'missing'}" for name, number in versions.items())
    detail = f"vlmdemo {__version__}, Python {platform.python_version()}, {libraries}, on {platform.platform()}"
    try:
        import_module("torchvision")  # This imports torch too, and fails if the two do not match.
    except Exception as error:
        problem = f"They cannot be imported ({first_line(error)}): install torch and torchvision together."
        return Finding(False, f"{detail}. {problem}")
    return Finding(all(versions[name] for name in _REQUIRED), detail)


def check_hub() -> Finding:
    """Check that downloads can be stored. Being offline is no failure, since downloaded models still run."""
    cache_folder = Path(constants.HF_HUB_CACHE)
    nearest_existing = next(path for path in (cache_folder, *cache_folder.absolute().parents) if path.exists())
    free_disk = format_bytes(shutil.disk_usage(nearest_existing).free)
    shown_path = str(cache_folder).replace(str(Path.home()), "~", 1)
    login = "signed in" if huggingface_hub.get_token() else "not signed in"
    detail = f"{_describe_connection()}; {login}; {free_disk} of disk free for {shown_path}"
    if nearest_existing.is_dir() and (os.access(nearest_existing, os.W_OK) or constants.HF_HUB_OFFLINE):
        return Finding(True, detail)
    return Finding(False, f"{detail}, which cannot be written to. Set HF_HOME to a folder that can.")


def _describe_connection() -> str:
    if constants.HF_HUB_OFFLINE:
        return "not asked, since HF_HUB_OFFLINE is set"
    try:
        huggingface_hub.get_session().head(constants.ENDPOINT, timeout=_HUB_TIMEOUT_S)
    except Exception as error:
        # Only its class is shown, since its message may hold a proxy's password.
        return f"not reachable ({type(error).__name__}), so only downloaded models will run"
    return "reachable"


def _find_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
