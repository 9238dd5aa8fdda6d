"""Tiny checkpoints made from a release's own small files, with only its widths and depths shrunk.

RELEASE_FILES names a folder with one folder for each release, such as `Molmo2-4B`. A file that one lacks is taken from
a release of its kind, or else from the synthetic checkpoint.
"""

import json
import os
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Tokenizer

from vlmdemo.cli.doctor.tiny import DECODER, TOWER, randomize, save_as_released
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.families.catalog import RELEASES
from vlmdemo.families.files import read_json

_SMALL = ["*.json", "*.jinja", "*.txt"]
_SIZES = {
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "depth", "num_heads", "out_hidden_size", "text_hidden_size", "deepstack_visual_indexes"),
    *("vit_layers", "num_experts", "num_experts_per_tok", "moe_intermediate_size", "mrope_section"),
}
_refusing = set()  # owners, so that the hub is not asked for each of their releases in vain


@cache
def _found(model):
    if folder := os.environ.get("RELEASE_FILES"):
        return path if (path := Path(folder) / short_name(model)).is_dir() else None
    if (owner := model.partition("/")[0]) in _refusing:
        return None
    try:
        return Path(snapshot_download(model, allow_patterns=_SMALL, ignore_patterns="*/*"))
    except Exception:
        _refusing.add(owner)
        return None


def own_files(release):
    return _found(release.id) or pytest.skip("needs the hub, or a folder of the release's files in RELEASE_FILES")


def build(release, folder):
    """What the release's folder lacks comes from another release of its kind, or else from our stand-in."""
    sources = [own_files(release)]
    if os.environ.get("RELEASE_FILES"):
        kin = (each for each in RELEASES if _kind(each) == _kind(release))
        sources += filter(
            None, (_found(each.id) for each in sorted(kin, key=lambda each: each.thinks != release.thinks))
        )
    real = {}
    for path in (path for source in sources for pattern in _SMALL for path in source.glob(pattern)):
        real.setdefault(path.stem if path.stem == "chat_template" else path.name, path)
    real.pop("model.safetensors.index.json", None)
    config = read_json(real.pop("config.json")) if "config.json" in real else pytest.skip("needs a config.json")
    added = read_json(real["tokenizer_config.json"])["added_tokens_decoder"] if "tokenizer_config.json" in real else {}

    vocab = release.decoder.vocab if added else DECODER.vocab
    shape = replace(DECODER, vocab=vocab, experts=4 * bool(release.decoder.experts))
    synthetic = release.family.synthetic(release.geometry, TOWER, shape, release.thinks)
    synthetic.write(folder)
    config = _shrunk(config, read_json(folder / "config.json"), own_ids=bool(added))
    config |= {key: config["text_config"][key] for key in _SIZES & config.keys()}  # Isaac's states them twice
    if "chat_template" in real:
        (folder / "chat_template.jinja").unlink()
    for path in real.values():
        if added or path.name != "generation_config.json":
            shutil.copyfile(path, folder / path.name)
    if added and "tokenizer.json" not in real:
        _add_tokens_at_their_ids(folder / "tokenizer.json", added)
    (folder / "config.json").write_text(json.dumps(config))

    torch.manual_seed(0)
    model = release.family.network.from_config(folder, dtype=torch.float32)
    randomize(model, min(map(int, added)) if added else synthetic.get_token_id(synthetic.special_tokens[0]))
    save_as_released(model, release, folder / "weights")
    shutil.move(folder / "weights" / "model.safetensors", folder)
    return folder


def _kind(release):
    """Releases of one kind share their tokenizer and their processor."""
    return release.family, release.decoder.vocab, release.geometry, bool(release.decoder.experts)


def _shrunk(real, ours, own_ids):
    shrunk = {}
    for key, value in real.items():
        if isinstance(value, dict):
            shrunk[key] = _shrunk(value, ours.get(key, {}), own_ids)
        elif key in ("layer_types", "rope_scaling_layers") and value:
            shrunk[key] = [
                each for each in value[: DECODER.layers] if not isinstance(each, int) or each < DECODER.layers
            ]
        elif own_ids or not key.endswith("_id"):
            shrunk[key] = value
    changed = _SIZES if own_ids else {*_SIZES, "vocab_size", *(key for key in ours if key.endswith("_id"))}
    return shrunk | {key: value for key, value in ours.items() if key in changed}


def _add_tokens_at_their_ids(path, added):
    """The words stay the stand-in's, since only the real tokenizer's added tokens are known."""
    content = json.loads(path.read_text(encoding="utf-8"))
    words = {word: id for word, id in content["model"]["vocab"].items() if id < min(map(int, added))}
    content["model"]["vocab"] = words | {token["content"]: int(id) for id, token in added.items()}
    tokenizer = Tokenizer.from_str(json.dumps(content | {"added_tokens": []}))
    tokenizer.add_tokens([AddedToken(**token) for token in added.values()])
    tokenizer.save(str(path))
