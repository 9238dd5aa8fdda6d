"""Write all of a checkpoint but its weights, in the form of a release, without downloading anything.

Such a *synthetic* checkpoint runs an architecture with random weights, and gives a model a processor before it has
been downloaded. Its tokenizer works on bytes, and its chat template is our own rendering of the released format.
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
# A piece of a chat template. It removes an earlier answer's reasoning from the variable `text`, as Qwen3's do.
DROP_PAST_REASONING = (
    "{% set text = text.split('</think>')[-1].lstrip('\n') "
    "if turn.role == 'assistant' and '</think>' in text else text %}"
)
_DIGITS_TO_LETTERS = str.maketrans("0123456789", "abcdefghij")


@dataclass
class SyntheticCheckpoint(ABC):
    """The files of a checkpoint of a given shape. Each family's subclass gives its settings and its chat template."""

    geometry: Any  # The family's own subclass of `Geometry`.
    tower: TowerShape
    decoder: DecoderShape
    thinks: bool = False  # Whether the chat template opens a reasoning block.

    special_tokens: ClassVar[tuple[str, ...]]  # These get the last ids of the vocabulary.
    tokens_past_vocabulary: ClassVar[tuple[str, ...]] = ()  # These get the ids after it, so they are never generated.
    eos_token: ClassVar[str] = "<|im_end|>"

    @property
    @abstractmethod
    def template(self) -> str:
        """The chat template, in Jinja."""

    @abstractmethod
    def build_settings(self) -> dict[str, Json]:
        """Return the contents of the model's and the processors' settings files, by file name."""

    def get_token_id(self, token: str) -> int:
        """Return the id of one of `special_tokens` or `tokens_past_vocabulary`."""
        first_special_id = self.decoder.vocab - len(self.special_tokens)
        added_tokens = self.special_tokens + self.tokens_past_vocabulary
        return first_special_id + added_tokens.index(token)

    def build_text_config(self) -> Json:
        """Return the keys of the language model's config that all families share."""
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

    def build_vision_config(self) -> Json:
        """Return the keys of the vision tower's config that most families share."""
        tower = self.tower
        return {
            "hidden_size": tower.width,
            "intermediate_size": tower.mlp,
            "num_hidden_layers": tower.layers,
            "num_attention_heads": tower.heads,
        }

    def write(self, folder: Path) -> None:
        """Write the settings files, the chat template and the tokenizer into a folder."""
        folder.mkdir(parents=True, exist_ok=True)
        eos_id = self.get_token_id(self.eos_token)
        files = self.build_settings() | {
            "generation_config.json": {"eos_token_id": eos_id, "pad_token_id": eos_id},
            "tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", "eos_token": self.eos_token},
        }
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content, indent=1), encoding="utf-8")
        (folder / "chat_template.jinja").write_text(self.template, encoding="utf-8")
        self._build_tokenizer().save(str(folder / "tokenizer.json"))

    def _build_tokenizer(self) -> Any:
        """Return a tokenizer whose vocabulary is the 256 bytes, then made-up words, and then the special tokens."""
        byte_tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
        filler_ids = range(len(byte_tokens), self.get_token_id(self.special_tokens[0]))
        # Each word spells its id in letters, as the pre-tokenizer would split digits off. Encoding an answer's text
        # then gives back the generated tokens. "Ġ" is a space.
        filler_words = [f"Ġz{token_id}".translate(_DIGITS_TO_LETTERS) for token_id in filler_ids]
        vocabulary = {word: token_id for token_id, word in enumerate(byte_tokens + filler_words)}

        tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], ignore_merges=True))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens([*self.special_tokens, *self.tokens_past_vocabulary])
        return tokenizer
