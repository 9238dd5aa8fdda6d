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
from urllib.parse import urlsplit

from huggingface_hub import HfApi, SpaceCardData

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import FILE_NAME
from vlmdemo.core.settings.reading import read_file

ROOT = Path(__file__).parents[1]
FILES, FOLDERS = ("app.py", "requirements.txt", "packages.txt", "LICENSE"), ("vlmdemo", "assets", "docs")
_LISTS = {
    "cpu.toml": ("cpu",),
    "zerogpu.toml": ("zero",),
    "gpu.toml": ("l4x", "a10g"),
    "gpu-48gb.toml": ("l40s", "a100", "h100", "h200", "rtx-pro-6000"),
}


def stage(folder: Path, settings: Path) -> None:
    """Only the named files go, so that nothing else in the checkout can be published."""
    values = read_file(settings)
    if values.get("login"):
        raise UserError(f"{settings} holds passwords, which all could read. Use the Space's secret VLMDEMO_LOGIN.")
    if not values["entries"]:
        raise UserError(f"{settings} lists no models. Add a [[models]] table for each that visitors may use.")
    for entry in values["entries"]:
        if local := [each for each in (entry.id, entry.adapter) if each and Path(each).is_absolute()]:
            raise UserError(f"{local[0]} is a folder here, which the Space will not have. Upload it to the hub.")
        if entry.server and urlsplit(entry.server.url).port not in (None, 80, 443, 8080):
            raise UserError(f"A Space cannot reach the server of {entry.name}. Put it on port 80, 443 or 8080.")
    with_keys = [entry.name for entry in values["entries"] if entry.server and entry.server.key_env]
    if with_keys and not values.get("public"):
        print(
            f"The Space will offer {', '.join(with_keys)} only once it has the secret VLMDEMO_LOGIN. "
            f"To let anyone spend the API key, put public = true at the top of {settings}.",
            file=sys.stderr,
        )
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Name a new folder.")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in FILES:
        shutil.copy(ROOT / name, folder)
    shutil.copy(settings, folder / FILE_NAME)
    models = sorted({entry.id for entry in values["entries"]})
    readme = f"---\n{front_matter(models)}\n---\n\n{(ROOT / 'README.md').read_text(encoding='utf-8')}"
    (folder / "README.md").write_text(readme, encoding="utf-8")


def front_matter(models: list[str]) -> str:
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
        models=models,
        fullWidth=True,
        startup_duration_timeout="1h",  # ZeroGPU downloads every model before the page opens
    )
    return card.to_yaml()


def settings_for(hardware: str | None) -> Path:
    """An unknown kind of hardware gets the list that fits any GPU."""
    fitting = (name for name, kinds in _LISTS.items() if (hardware or "cpu").startswith(kinds))
    return ROOT / "deploy" / next(fitting, "gpu-16gb.toml")


def deploy(api: HfApi, space: str, hardware: str | None, settings: Path | None) -> None:
    exists, current = api.repo_exists(space, repo_type="space"), None
    if exists:
        runtime = api.get_space_runtime(space)
        current = runtime.requested_hardware or runtime.hardware
    with tempfile.TemporaryDirectory() as folder:
        stage(Path(folder), settings or settings_for(hardware or current))  # first, so that a refusal changes nothing
        if not exists:
            api.create_repo(space, repo_type="space", space_sdk="gradio", space_hardware=hardware)
        elif hardware and hardware != current:
            api.request_space_hardware(space, hardware)
        outdated = [f"{name}/*" for name in FOLDERS]
        api.upload_folder(repo_id=space, repo_type="space", folder_path=folder, delete_patterns=outdated)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="make deploy", description=__doc__)
    parser.add_argument("--space", default="")
    parser.add_argument("--hardware", help="such as cpu-basic, l4x1 or zero-a10g (ZeroGPU); default: as it is")
    parser.add_argument("--settings", type=Path, help="default: the file in deploy/ that fits the hardware")
    parser.add_argument("--dry-run", type=Path, metavar="FOLDER", help="only write the files there")
    given = parser.parse_args(argv)
    try:
        if given.dry_run:
            stage(given.dry_run, given.settings or settings_for(given.hardware))
            print(f"Nothing was uploaded. The Space's files are in {given.dry_run}; `python app.py` there starts it.")
            return 0
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", given.space):
            raise UserError("Name the Space: make deploy SPACE=owner/name")
        deploy(HfApi(), given.space, given.hardware, given.settings)
        print(f"Uploaded. It is being built at https://huggingface.co/spaces/{given.space}")
        return 0
    except UserError as error:
        print(error, file=sys.stderr)
    except Exception as error:
        way = "Check the network, and sign in with `hf auth login` with a token that may write to it."
        print(f"{given.space} could not be deployed ({first_line(error)}). {way}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    raise SystemExit(main())
