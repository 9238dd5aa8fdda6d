"""All of a checkpoint but its weights, in the released layout, for running an architecture with random weights.

The tokenizer works on bytes and the chat template is our own rendering of the released format.
"""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from vlmdemo.families.files import Json
from vlmdemo.families.shape import DecoderShape, TowerShape

NORMALIZATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
DROP_PAST_REASONING = (  # from `text`, as Qwen3's templates do
    "{% set text = text.split('</think>')[-1].lstrip('\n') "
    "if turn.role == 'assistant' and '</think>' in text else text %}"
)
_LETTERS = str.maketrans("0123456789", "abcdefghij")


@dataclass
class SyntheticCheckpoint(ABC):
    geometry: Any  # the family's own
    tower: TowerShape
    decoder: DecoderShape
    thinks: bool = False

    special_tokens: ClassVar[tuple[str, ...]]  # they end the vocabulary
    tokens_past_vocabulary: ClassVar[tuple[str, ...]] = ()
    eos: ClassVar[str] = "<|im_end|>"

    @property
    @abstractmethod
    def template(self) -> str: ...

    @abstractmethod
    def build_settings(self) -> dict[str, Json]:
        """The settings files, by name."""

    def get_token_id(self, token: str) -> int:
        tokens = self.special_tokens + self.tokens_past_vocabulary
        return self.decoder.vocab - len(self.special_tokens) + tokens.index(token)

    def text_config(self) -> Json:
        decoder = self.decoder
        return {
            "hidden_size": decoder.width,
            "intermediate_size": decoder.mlp,
            "num_hidden_layers": decoder.layers,
            "num_attention_heads": decoder.heads,
            "num_key_value_heads": decoder.kv_heads,
            "head_dim": decoder.head_dim,
            "vocab_size": decoder.vocab,
            "max_position_embeddings": self.geometry.context,
            "tie_word_embeddings": decoder.tied,
            "rope_theta": 1e6,
            **decoder.extra,
        }

    def vision_config(self) -> Json:
        tower = self.tower
        return {
            "hidden_size": tower.width,
            "intermediate_size": tower.mlp,
            "num_hidden_layers": tower.layers,
            "num_attention_heads": tower.heads,
        }

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        files = self.build_settings() | {
            "generation_config.json": {
                "eos_token_id": self.get_token_id(self.eos),
                "pad_token_id": self.get_token_id(self.eos),
            },
            "tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", "eos_token": self.eos},
        }
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=1), encoding="utf-8")
        (folder / "chat_template.jinja").write_text(self.template, encoding="utf-8")
        self._tokenizer().save(str(folder / "tokenizer.json"))

    def _tokenizer(self) -> Any:
        words = sorted(pre_tokenizers.ByteLevel.alphabet())
        # Words of letters alone are not split, so an answer reads back as the tokens that wrote it.
        words += [f"Ġz{id}".translate(_LETTERS) for id in range(len(words), self.get_token_id(self.special_tokens[0]))]
        tokenizer = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, [], ignore_merges=True))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens([*self.special_tokens, *self.tokens_past_vocabulary])
        return tokenizer
