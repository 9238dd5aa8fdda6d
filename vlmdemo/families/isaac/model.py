"""Isaac, composed from transformers' SigLIP2 encoder and Qwen3 decoder. Modules are named as in the 0.2 releases."""

from dataclasses import fields
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, Qwen3Config, Qwen3Model, Siglip2VisionConfig
from transformers.models.siglip2.modeling_siglip2 import Siglip2Encoder

from vlmdemo.families.files import Json


class IsaacConfig(PreTrainedConfig):
    model_type = "isaac"
    sub_configs_defaults: ClassVar = {"text_config": Qwen3Config, "vision_config": Siglip2VisionConfig}

    text_config: Any = None
    vision_config: Any = None
    shuffle: int = 2
    mrope_section: Any = None
    tie_word_embeddings: bool = False


def read_config(raw: Json, tied: bool) -> IsaacConfig:
    """From either form of config.json: flat, or with a text_config, over which the top level wins."""
    text = (raw.get("text_config") or {}) | {key: value for key, value in raw.items() if value is not None}
    rope = (text.get("rope_scaling") or {}) | (text.get("rope_parameters") or {})
    if rope.get("rope_type", "default") != "default":
        raise ValueError(f"rope_type {rope['rope_type']!r} is not that of any Isaac release")
    theta = text.get("rope_theta") or rope["rope_theta"]
    vision = raw["vision_config"]
    config = IsaacConfig(
        text_config=_only(Qwen3Config, text | {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}),
        vision_config=_only(Siglip2VisionConfig, vision),
        shuffle=vision.get("pixel_shuffle_scale_factor", 2),
        mrope_section=rope.get("mrope_section"),
        tie_word_embeddings=tied,
    )
    if quantization := raw.get("quantization_config"):
        config.quantization_config = quantization
    return config


def _only(kind: Any, values: Json) -> Any:
    own = {field.name for field in fields(kind)} - {field.name for field in fields(PreTrainedConfig)}
    return kind(**{key: value for key, value in values.items() if key in own})


class Rotary(nn.Module):
    """Three-axis rotary positions in contiguous runs. Isaac never interleaves, whatever its config says."""

    def __init__(self, config: IsaacConfig) -> None:
        super().__init__()
        self.theta, self.width = config.text_config.rope_parameters["rope_theta"], config.text_config.head_dim
        self.sections = config.mrope_section or [self.width // 4, self.width // 8, self.width // 8]

    def forward(self, states: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """`position_ids` is [batch, tokens, 3]: time, row, column."""
        steps = torch.arange(0, self.width, 2, dtype=torch.float32, device=position_ids.device)
        runs = (1.0 / self.theta ** (steps / self.width)).split(self.sections)
        angles = torch.cat([position_ids[..., axis, None] * run for axis, run in enumerate(runs)] * 2, dim=-1)
        return angles.cos().to(states), angles.sin().to(states)


class PatchEmbeddings(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.patch_embedding = nn.Linear(config.num_channels * config.patch_size**2, config.hidden_size)
        self.position_embedding = nn.Embedding(config.num_patches, config.hidden_size)

    def forward(self, patches: Tensor) -> Tensor:
        """[images, rows, columns, pixels] to [images, rows * columns, width]."""
        embedded = self.patch_embedding(patches).flatten(1, 2)
        count = self.position_embedding.num_embeddings
        side = round(count**0.5)
        # On the CPU in float32: not every device antialiases, least of all in half precision.
        table = self.position_embedding(torch.arange(count, device=patches.device)).cpu().float()
        table = nn.functional.interpolate(
            table.T.reshape(1, -1, side, side), patches.shape[1:3], mode="bilinear", antialias=True
        )
        return embedded + table[0].flatten(1).T.to(embedded)


class Tower(nn.Module):
    def __init__(self, config: IsaacConfig) -> None:
        super().__init__()
        self.shuffle = config.shuffle
        self.embeddings = PatchEmbeddings(config.vision_config)
        self.encoder = Siglip2Encoder(config.vision_config)
        self.post_layernorm = nn.LayerNorm(config.vision_config.hidden_size, eps=config.vision_config.layer_norm_eps)

    def forward(self, patches: Tensor) -> Tensor:
        """[images, rows, columns, pixels] to a token for each block of patches, their vectors end to end."""
        states = self.post_layernorm(self.encoder(self.embeddings(patches)).last_hidden_state)
        images, rows, columns = len(patches), patches.shape[1] // self.shuffle, patches.shape[2] // self.shuffle
        blocks = states.view(images, rows, self.shuffle, columns, self.shuffle, -1).transpose(2, 3)
        return blocks.reshape(images, rows * columns, -1)


class Isaac(PreTrainedModel):
    config_class = IsaacConfig
    _supports_sdpa = True
    _no_split_modules: ClassVar = ["Qwen3DecoderLayer", "Tower"]
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.text_model.embed_tokens.weight"}
    _keys_to_ignore_on_load_unexpected: ClassVar = ["rotary_emb"]

    def __init__(self, config: IsaacConfig) -> None:
        super().__init__(config)
        text, width = config.text_config, config.vision_config.hidden_size * config.shuffle**2
        text_model = Qwen3Model(text)
        text_model.rotary_emb = Rotary(config)
        vision_embedding = nn.Sequential(
            Tower(config),
            nn.Linear(width, 4 * width, bias=False),
            nn.SiLU(),
            nn.Linear(4 * width, text.hidden_size, bias=False),
        )
        self.model = nn.ModuleDict({"vision_embedding": vision_embedding, "text_model": text_model})
        self.lm_head = nn.Linear(text.hidden_size, text.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self) -> Any:
        return self.get_submodule("model.text_model.embed_tokens")
