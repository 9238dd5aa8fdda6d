"""Read a checkpoint's settings files and find its weights, without importing transformers."""

import json
from pathlib import Path
from typing import Any

from vlmdemo.core.errors import UserError, first_line

SETTINGS_FILES = ("config.json", "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# The files that may hold the chat template. The first that has one wins.
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")

Json = dict[str, Any]


def read_json(path: Path) -> Json:
    """Return the JSON object in a file, or an empty one if there is no such file."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if not isinstance(content, dict):
            raise ValueError("not a JSON object")
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). Download the checkpoint again.") from error
    return content


class SettingsFiles:
    """The contents of a checkpoint's settings files. A file that is absent counts as empty.

    `config`, `preprocessor`, `processor` and `video_preprocessor` are whole files. `text`, `image` and `video` are the
    settings of the language model, the image processor and the video processor, from whichever file holds them.
    """

    def __init__(self, folder: Path) -> None:
        contents = [read_json(folder / name) for name in SETTINGS_FILES]
        self.folder = folder
        self.config, self.preprocessor, self.processor, self.video_preprocessor = contents
        self.text: Json = self.config.get("text_config") or {}
        # Releases keep a file for each processor. transformers 5 saves them nested in one file, and prefers that.
        self.image: Json = self.processor.get("image_processor") or self.preprocessor
        self.video: Json = self.processor.get("video_processor") or self.video_preprocessor or self.preprocessor


def read_template(folder: Path) -> str | None:
    """Return a checkpoint's chat template, or None if it has none."""
    jinja_name, *json_names = TEMPLATE_FILES
    if (folder / jinja_name).is_file():
        return (folder / jinja_name).read_text(encoding="utf-8", errors="replace")
    for name in json_names:
        template = read_json(folder / name).get("chat_template")
        if isinstance(template, str):
            return template
    return None


def list_weight_files(folder: Path) -> list[Path]:
    """Return the files that should hold the weights, whether or not they are there."""
    index = read_json(folder / "model.safetensors.index.json")
    shards = set(index.get("weight_map", {}).values())
    single_file = folder / "model.safetensors"
    if shards and not single_file.exists():
        return [folder / shard for shard in sorted(shards)]
    return [single_file]
