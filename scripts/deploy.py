"""Put the app on a Hugging Face Space, which is created if it does not exist.

Usage: make deploy SPACE=owner/name [HARDWARE=zero-a10g] [SETTINGS=FILE] [DRY_RUN=FOLDER]
"""

import argparse
import re
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import HfApi, SpaceCardData

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import FILE_NAME
from vlmdemo.core.settings.reading import read_file

ROOT = Path(__file__).parents[1]
# Only these are uploaded, so that nothing else in the checkout can be published.
FILES = ("app.py", "requirements.txt", "packages.txt", "LICENSE")
FOLDERS = ("vlmdemo", "assets", "docs")

# For each settings file in deploy/, how the names of the hardware that it suits begin.
_HARDWARE_PREFIXES = {
    "cpu.toml": ("cpu",),
    "zerogpu.toml": ("zero",),
    "gpu.toml": ("l4x", "a10g"),
    "gpu-48gb.toml": ("l40s", "a100", "h100", "h200", "rtx-pro-6000"),
}
_ANY_GPU_SETTINGS = "gpu-16gb.toml"
_REACHABLE_PORTS = (None, 80, 443, 8080)  # None stands for an address that names no port.


def check_settings(values: dict[str, Any], settings_file: Path) -> None:
    """Refuse settings that would publish a password, or that cannot work on a Space."""
    if values.get("login"):
        raise UserError(f"{settings_file} holds passwords, which all could read. Use the Space's secret VLMDEMO_LOGIN.")
    if not values["entries"]:
        raise UserError(f"{settings_file} lists no models. Add a [[models]] table for each that visitors may use.")
    for entry in values["entries"]:
        for location in (entry.id, entry.adapter):
            if location and Path(location).is_absolute():
                raise UserError(f"{location} is a folder here, which the Space will not have. Upload it to the hub.")
        if entry.server and urlsplit(entry.server.url).port not in _REACHABLE_PORTS:
            raise UserError(f"A Space cannot reach the server of {entry.name}. Put it on port 80, 443 or 8080.")


def warn_about_api_keys(values: dict[str, Any], settings_file: Path) -> None:
    """Say which models the Space will hide while it has no login, because they spend an API key."""
    names = [entry.name for entry in values["entries"] if entry.server and entry.server.key_env]
    if names and not values.get("public"):
        print(
            f"The Space will offer {', '.join(names)} only once it has the secret VLMDEMO_LOGIN. "
            f"To let anyone spend the API key, put public = true at the top of {settings_file}.",
            file=sys.stderr,
        )


def stage(folder: Path, settings_file: Path) -> None:
    """Check the settings, and write all of the Space's files into an empty folder."""
    values = read_file(settings_file)
    check_settings(values, settings_file)
    warn_about_api_keys(values, settings_file)
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Name a new folder.")

    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in FILES:
        shutil.copy(ROOT / name, folder)
    shutil.copy(settings_file, folder / FILE_NAME)

    model_ids = sorted({entry.id for entry in values["entries"]})
    front_matter = make_front_matter(model_ids)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (folder / "README.md").write_text(f"---\n{front_matter}\n---\n\n{readme}", encoding="utf-8")


def make_front_matter(model_ids: list[str]) -> str:
    """Return the YAML for the top of the README, from which the hub reads a Space's configuration."""
    card = SpaceCardData(
        title="vlmdemo",
        emoji="🔎",
        colorFrom="blue",
        colorTo="indigo",
        sdk="gradio",
        sdk_version=version("gradio"),
        python_version="3.12",
        app_file="app.py",
        short_description="Chat with vision-language models and see what they see",
        license="apache-2.0",
        models=model_ids,
        fullWidth=True,
        startup_duration_timeout="1h",  # ZeroGPU downloads every model before the page opens.
    )
    return card.to_yaml()


def settings_for(hardware: str | None) -> Path:
    """Return the settings file in deploy/ that suits the hardware. An unknown kind gets the one that fits any GPU."""
    hardware = hardware or "cpu"
    for file_name, prefixes in _HARDWARE_PREFIXES.items():
        if hardware.startswith(prefixes):
            return ROOT / "deploy" / file_name
    return ROOT / "deploy" / _ANY_GPU_SETTINGS


def deploy(api: HfApi, space: str, hardware: str | None, settings_file: Path | None) -> None:
    """Create or update the Space. With no `hardware`, it keeps what it has."""
    space_exists = api.repo_exists(space, repo_type="space")
    current_hardware = None
    if space_exists:
        runtime = api.get_space_runtime(space)
        current_hardware = runtime.requested_hardware or runtime.hardware
    if settings_file is None:
        settings_file = settings_for(hardware or current_hardware)

    with tempfile.TemporaryDirectory() as folder:
        stage(Path(folder), settings_file)  # This comes first, so that refused settings change nothing on the hub.
        if not space_exists:
            api.create_repo(space, repo_type="space", space_sdk="gradio", space_hardware=hardware)
        elif hardware and hardware != current_hardware:
            api.request_space_hardware(space, hardware)
        old_files = [f"{name}/*" for name in FOLDERS]
        api.upload_folder(repo_id=space, repo_type="space", folder_path=folder, delete_patterns=old_files)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make deploy", description=__doc__)
    parser.add_argument("--space", default="")
    parser.add_argument("--hardware", help="such as cpu-basic, l4x1 or zero-a10g (ZeroGPU); default: as it is")
    parser.add_argument("--settings", type=Path, help="default: the file in deploy/ that fits the hardware")
    parser.add_argument("--dry-run", type=Path, metavar="FOLDER", help="only write the files there")
    arguments = parser.parse_args(argv)
    try:
        if arguments.dry_run:
            folder = arguments.dry_run
            stage(folder, arguments.settings or settings_for(arguments.hardware))
            print(f"Nothing was uploaded. The Space's files are in {folder}; `python app.py` there starts it.")
            return 0
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", arguments.space):
            raise UserError("Name the Space: make deploy SPACE=owner/name")
        deploy(HfApi(), arguments.space, arguments.hardware, arguments.settings)
        print(f"Uploaded. It is being built at https://huggingface.co/spaces/{arguments.space}")
        return 0
    except UserError as error:
        print(error, file=sys.stderr)
    except Exception as error:
        advice = "Check the network, and sign in with `hf auth login` with a token that may write to it."
        print(f"{arguments.space} could not be deployed ({first_line(error)}). {advice}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    raise SystemExit(main())
