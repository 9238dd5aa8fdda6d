"""A checkpoint's settings files, read without transformers."""

import json
from pathlib import Path
from typing import Any

from vlmdemo.core.errors import UserError, first_line

SETTINGS_FILES = ("config.json", "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")  # the first that has one wins

Json = dict[str, Any]


def read_json(path: Path) -> Json:
    """Empty if the file is absent."""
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
    def __init__(self, folder: Path) -> None:
        self.config, self.preprocessor, self.processor, video = (read_json(folder / name) for name in SETTINGS_FILES)
        self.text: Json = self.config.get("text_config") or {}
        # Releases keep a file for each processor. transformers 5 saves them nested in one, and prefers that.
        self.image: Json = self.processor.get("image_processor") or self.preprocessor
        self.video: Json = self.processor.get("video_processor") or video or self.preprocessor


def read_template(folder: Path) -> str | None:
    plain, *wrapped = (folder / name for name in TEMPLATE_FILES)
    if plain.is_file():
        return plain.read_text(encoding="utf-8", errors="replace")
    templates = (read_json(path).get("chat_template") for path in wrapped)
    return next((template for template in templates if isinstance(template, str)), None)


def list_weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights, whether or not they are there."""
    shards = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    whole = folder / "model.safetensors"
    return [folder / shard for shard in sorted(shards)] if shards and not whole.exists() else [whole]
