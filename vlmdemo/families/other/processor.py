"""Runs any model's processor on a picture, from its settings files alone: it needs no weights and no tokenizer."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor
from transformers import AutoImageProcessor, AutoProcessor, PreTrainedTokenizerFast

_SPECIAL_TOKEN = re.compile(r"<[^<>]{1,60}>|\[\w{1,60}\]")
_OWN_FILES_ONLY = {"trust_remote_code": False, "local_files_only": True}
_TRIAL_SIZE = (224, 224)
_ONE_PICTURE_CHAT = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]


class Processed(NamedTuple):
    """What a processor makes of one picture."""

    tensors: dict[str, Tensor]  # Its floating-point outputs, by name. The pixels are among them.
    token_count: int | None  # The picture's visual tokens in the prompt, or None if they cannot be counted.


class PictureProcessor:
    """A model's processor, as far as it deals with pictures. One thread at a time may use it.

    The *image processor* makes the pixels. The *whole* processor calls that, perhaps with options of its own, and
    repeats a placeholder in the prompt for each visual token. If the whole cannot run here, tokens are not counted.
    """

    def __init__(self, folder: Path) -> None:
        self.image_processor = AutoImageProcessor.from_pretrained(folder, **_OWN_FILES_ONLY)
        self._whole: Any = None
        self._prompt: str | None = None  # One that the whole processor accepts with a picture.
        with suppress(Exception):  # Each of a hundred processors has its own ways to fail.
            self._whole = AutoProcessor.from_pretrained(folder, tokenizer=_AnyTokenizer(), **_OWN_FILES_ONLY)
            self._prompt = self._find_prompt()

    def run(self, image: Image.Image, options: Mapping[str, Any]) -> Processed:
        """Process a picture, with these options in place of the checkpoint's own."""
        if self._prompt is None:
            own_options = getattr(self._whole, "images_kwargs", None) or {}
            outputs = self.image_processor(images=[image], **{**own_options, **options, "return_tensors": "pt"})
            return Processed(_collect_float_tensors(outputs), token_count=None)
        outputs = self._whole(images=[image], text=[self._prompt], return_tensors="pt", **options)
        return Processed(_collect_float_tensors(outputs), _count_visual_tokens(outputs["input_ids"]))

    def _find_prompt(self) -> str:
        """Return the bare placeholder of a picture, or a whole chat if the processor insists on its markers."""
        image = Image.new("RGB", _TRIAL_SIZE)
        prompt = str(self._whole.image_token)
        try:
            self._whole(images=[image], text=[prompt], return_tensors="pt")
        except ValueError:
            prompt = self._whole.apply_chat_template(_ONE_PICTURE_CHAT)
            self._whole(images=[image], text=[prompt], return_tensors="pt")
        return prompt


class _AnyTokenizer(PreTrainedTokenizerFast):
    """A tokenizer that knows only special tokens, and learns each when it first meets it.

    That is enough for a processor to expand a picture's placeholder. A real tokenizer is a download of up to 30 MB.
    """

    UNKNOWN_ID = 0  # All ordinary text has this id.

    def __init__(self) -> None:
        backend = Tokenizer(WordLevel({"<unk>": self.UNKNOWN_ID}, unk_token="<unk>"))
        names = ("unk", "bos", "eos", "pad")
        super().__init__(tokenizer_object=backend, **{f"{name}_token": f"<{name}>" for name in names})
        self._is_learning = True

    def __getattr__(self, name: str) -> Any:
        """Make up any token that a processor asks for by name, such as `boi_token` or `boi_token_id`."""
        token_name = name.removesuffix("_id")
        is_further_token = token_name.endswith("_token") and token_name not in self.SPECIAL_TOKENS_ATTRIBUTES
        if not (is_further_token and "_is_learning" in self.__dict__):
            return super().__getattr__(name)
        token = f"<{token_name}>"
        return token if name == token_name else self.convert_tokens_to_ids(token)

    def __call__(self, text: Any, *args: Any, **options: Any) -> Any:
        self._learn(text)
        return super().__call__(text, *args, **options)

    def encode(self, text: Any, *args: Any, **options: Any) -> Any:
        self._learn(text)
        return super().encode(text, *args, **options)

    def convert_tokens_to_ids(self, tokens: Any) -> Any:
        if isinstance(tokens, str) and "_is_learning" in self.__dict__:  # A token need not look like one.
            self.backend_tokenizer.add_special_tokens([tokens])
        return super().convert_tokens_to_ids(tokens)

    def _learn(self, texts: str | list[str] | None) -> None:
        if texts and "_is_learning" in self.__dict__:
            tokens = dict.fromkeys(_SPECIAL_TOKEN.findall("".join(texts)))
            self.backend_tokenizer.add_special_tokens(list(tokens))


def _count_visual_tokens(input_ids: Tensor) -> int | None:
    """Return how often the commonest special token occurs. The others are markers, such as those that end a row."""
    counts = Counter(input_ids.flatten().tolist())
    del counts[_AnyTokenizer.UNKNOWN_ID]
    count = max(counts.values(), default=0)
    # A model with a single placeholder expands it by itself, or sees the picture through cross-attention.
    return count if count > 1 else None


def _collect_float_tensors(outputs: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors = {}
    for name, value in outputs.items():
        while isinstance(value, list | tuple) and len(value) == 1:
            value = value[0]
        if torch.is_tensor(value) and value.is_floating_point() and value.ndim > 1:
            tensors[name] = value
    return tensors
