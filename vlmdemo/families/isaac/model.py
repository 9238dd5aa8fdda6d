"""Isaac's architecture, which transformers lacks. We compose it from transformers' SigLIP2 encoder and Qwen3 decoder.

The modules have the names that their weights have in the releases of Isaac 0.2.
"""

from dataclasses import fields
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, Qwen3Config, Qwen3Model, Siglip2VisionConfig
from transformers.models.siglip2.modeling_siglip2 import Siglip2Encoder

from vlmdemo.families.files import Json

_PROJECTOR_EXPANSION = 4  # The width of the projector's hidden layer, as a multiple of its input's.


class IsaacConfig(PreTrainedConfig):
    model_type = "isaac"
    # transformers reads this to learn which attributes are configs themselves.
    sub_configs_defaults: ClassVar = {"text_config": Qwen3Config, "vision_config": Siglip2VisionConfig}

    text_config: Any = None
    vision_config: Any = None
    shuffle: int = 2  # The side of a token, in patches.
    mrope_section: Any = None  # How many rotary frequencies go to time, to rows and to columns.
    tie_word_embeddings: bool = False


def build_config(config_json: Json, is_head_tied: bool) -> IsaacConfig:
    """Build the config from the contents of config.json.

    The decoder's keys are at the top level in 0.1, and in `text_config` in 0.2. Where both have one, the top wins.
    """
    top_level = {key: value for key, value in config_json.items() if value is not None}
    text_settings = (config_json.get("text_config") or {}) | top_level
    rope = (text_settings.get("rope_scaling") or {}) | (text_settings.get("rope_parameters") or {})
    if rope.get("rope_type", "default") != "default":
        raise ValueError(f"rope_type {rope['rope_type']!r} is not that of any Isaac release")
    theta = text_settings.get("rope_theta") or rope["rope_theta"]
    text_settings["rope_parameters"] = {"rope_type": "default", "rope_theta": theta}
    vision_settings = config_json["vision_config"]
    config = IsaacConfig(
        text_config=_build_sub_config(Qwen3Config, text_settings),
        vision_config=_build_sub_config(Siglip2VisionConfig, vision_settings),
        shuffle=vision_settings.get("pixel_shuffle_scale_factor", 2),
        mrope_section=rope.get("mrope_section"),
        tie_word_embeddings=is_head_tied,
    )
    if config_json.get("quantization_config"):
        config.quantization_config = config_json["quantization_config"]
    return config


def _build_sub_config(config_class: Any, settings: Json) -> Any:
    """Build a config from only those settings that its class declares beyond what all configs have."""
    common_keys = {field.name for field in fields(PreTrainedConfig)}
    specific_keys = {field.name for field in fields(config_class)} - common_keys
    return config_class(**{key: value for key, value in settings.items() if key in specific_keys})


class RotaryEmbedding(nn.Module):
    """Rotary positions on three axes (MRoPE). Each axis turns one contiguous section of the frequencies.

    Isaac never interleaves the sections, whatever its config says.
    """

    def __init__(self, config: IsaacConfig) -> None:
        super().__init__()
        self.theta = config.text_config.rope_parameters["rope_theta"]
        self.head_dim = config.text_config.head_dim
        self.sections = config.mrope_section or [self.head_dim // 4, self.head_dim // 8, self.head_dim // 8]

    def forward(self, states: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines, each [batch, tokens, head_dim], in the dtype of `states`.

        `position_ids` is [batch, tokens, 3], with the time, the row and the column of each token.
        """
        steps = torch.arange(0, self.head_dim, 2, dtype=torch.float32, device=position_ids.device)
        frequencies = 1.0 / self.theta ** (steps / self.head_dim)  # [head_dim / 2]
        angles_by_axis = [
            position_ids[..., axis, None] * section  # [batch, tokens, frequencies in the section]
            for axis, section in enumerate(frequencies.split(self.sections))
        ]
        angles = torch.cat(angles_by_axis + angles_by_axis, dim=-1)  # Both halves of a head turn by the same angles.
        return angles.cos().to(states), angles.sin().to(states)


class PatchEmbeddings(nn.Module):
    """Embeds patches, and adds a square table of learned positions that is resized to the picture's shape."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.patch_embedding = nn.Linear(config.num_channels * config.patch_size**2, config.hidden_size)
        self.position_embedding = nn.Embedding(config.num_patches, config.hidden_size)

    def forward(self, patches: Tensor) -> Tensor:
        """Turn [images, rows, columns, values in a patch] into [images, rows * columns, width]."""
        _, rows, columns, _ = patches.shape
        embedded = self.patch_embedding(patches).flatten(1, 2)

        position_count = self.position_embedding.num_embeddings
        side = round(position_count**0.5)
        table = self.position_embedding(torch.arange(position_count, device=patches.device))  # [side * side, width]
        # The table is resized on the CPU in float32. Not every device antialiases, least of all in half precision.
        table = table.cpu().float().T.reshape(1, -1, side, side)  # [1, width, side, side]
        table = nn.functional.interpolate(table, (rows, columns), mode="bilinear", antialias=True)
        positions = table[0].flatten(1).T  # [rows * columns, width]
        return embedded + positions.to(embedded)


class VisionTower(nn.Module):
    """A SigLIP2 encoder, followed by the pixel shuffle, which joins each square block of patches into one token."""

    def __init__(self, config: IsaacConfig) -> None:
        super().__init__()
        self.shuffle = config.shuffle
        self.embeddings = PatchEmbeddings(config.vision_config)
        self.encoder = Siglip2Encoder(config.vision_config)
        self.post_layernorm = nn.LayerNorm(config.vision_config.hidden_size, eps=config.vision_config.layer_norm_eps)

    def forward(self, patches: Tensor) -> Tensor:
        """Turn [images, rows, columns, values in a patch] into [images, tokens, shuffle * shuffle * width]."""
        image_count, patch_rows, patch_columns, _ = patches.shape
        states = self.encoder(self.embeddings(patches)).last_hidden_state  # [images, rows * columns, width]
        states = self.post_layernorm(states)

        token_rows = patch_rows // self.shuffle
        token_columns = patch_columns // self.shuffle
        blocks = states.view(image_count, token_rows, self.shuffle, token_columns, self.shuffle, -1)
        blocks = blocks.transpose(2, 3)  # [images, token rows, token columns, shuffle, shuffle, width]
        return blocks.reshape(image_count, token_rows * token_columns, -1)


class Isaac(PreTrainedModel):
    """All of Isaac's weights. It has no `forward`, since `IsaacNetwork` calls its parts."""

    config_class = IsaacConfig
    _supports_sdpa = True
    _no_split_modules: ClassVar = ["Qwen3DecoderLayer", "VisionTower"]
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.text_model.embed_tokens.weight"}
    _keys_to_ignore_on_load_unexpected: ClassVar = ["rotary_emb"]

    def __init__(self, config: IsaacConfig) -> None:
        super().__init__(config)
        text_config = config.text_config
        text_model = Qwen3Model(text_config)
        text_model.rotary_emb = RotaryEmbedding(config)

        token_width = config.vision_config.hidden_size * config.shuffle**2
        hidden_width = _PROJECTOR_EXPANSION * token_width
        vision_embedding = nn.Sequential(
            VisionTower(config),
            # These three are the projector, from the tower's tokens to the decoder's width.
            nn.Linear(token_width, hidden_width, bias=False),
            nn.SiLU(),
            nn.Linear(hidden_width, text_config.hidden_size, bias=False),
        )
        self.model = nn.ModuleDict({"vision_embedding": vision_embedding, "text_model": text_model})
        self.lm_head = nn.Linear(text_config.hidden_size, text_config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self) -> Any:
        return self.get_submodule("model.text_model.embed_tokens")
