"""Turn a conversation into token ids, through the checkpoint's own chat template. No pixels are needed.

1. Each turn becomes a `Message`, in which a layout stands for each image or video.
2. The chat template renders the messages as text, and writes a *placeholder* such as `<image>` for each layout.
3. Each placeholder is expanded to the family's markers and *slots*. A slot is a token whose embedding later receives
   the features of one visual token.
4. The text is tokenized.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image
from transformers import AutoProcessor

from vlmdemo.core.errors import UserError
from vlmdemo.families.files import Json, read_json
from vlmdemo.families.layout import Layout, Visual
from vlmdemo.families.request import Turn
from vlmdemo.families.tokens import SafeTokenizer

MessagePart = str | Layout  # A layout stands for one placeholder: an image, one still of a clip, or a video.

# In a prompt for display, this is a collapsed run of slots and the marker that ends its row, twice or more.
_REPEATED_ROWS = re.compile(r"(⟨[^⟩]{1,40}⟩<\w{1,20}>)\1+")


@dataclass(frozen=True)
class Message:
    """A turn or the system prompt, as a chat template or a server gets it."""

    role: str
    parts: tuple[MessagePart, ...]


@dataclass(frozen=True)
class Prompt:
    """A whole conversation as token ids, up to where the answer begins.

    `Prompter.build` gives each visual all its slots. If a video is pruned, the engine then makes a copy without the
    dropped tokens, in which each visual has `Visual.tokens` slots.
    """

    ids: list[int]
    visuals: tuple[Visual, ...]
    slots: list[int]  # The index in `ids` of each visual token, in the order of `visuals`.
    reasoning_open: bool  # Whether the template has opened a reasoning block, inside which the answer begins.
    # The number of leading tokens among which some attend to later ones, so that they must be computed together.
    bidirectional_prefix: int = 0
    system: str = ""

    @property
    def first_slots(self) -> list[int]:
        """For each visual, the index in `slots` of its first token. Any pruning must have been done already."""
        starts = []
        start = 0
        for visual in self.visuals:
            starts.append(start)
            start += visual.tokens
        return starts


def build_visual_parts(layout: Layout) -> list[MessagePart]:
    """Return the parts that stand for one input: its layout, or for stills a time and the layout for each frame."""
    if not layout.stills:
        return [layout]
    parts: list[MessagePart] = []
    for time_s in layout.times:
        parts += [f"Frame at {time_s:.1f} s:", layout]
    return parts


def build_messages(
    turns: Sequence[Turn],
    visuals: Sequence[Visual],
    system: str,
    escape: Callable[[str], str] = str,
    build_parts: Callable[[Layout], list[MessagePart]] = build_visual_parts,
) -> list[Message]:
    """Return a message for the system prompt, if there is one, and a message for each turn, with its parts in order.

    `visuals` are the media of all turns, in order. `escape` is applied to all text that we did not write ourselves.
    """
    messages = []
    if system.strip():
        messages.append(Message("system", (escape(system),)))
    remaining_visuals = iter(visuals)
    for turn in turns:
        parts: list[MessagePart] = []
        for part in turn.parts:
            if isinstance(part, str):
                parts.append(escape(part))
            else:
                parts += build_parts(next(remaining_visuals).layout)
        if not parts:
            parts.append("")
        messages.append(Message(turn.role, tuple(parts)))
    return messages


class Prompter:
    """Builds the prompts of one checkpoint. Each family has a subclass, which must at least expand placeholders."""

    placeholders: ClassVar[tuple[str, ...]]  # What the template writes for an image or a video.
    slot_tokens: ClassVar[tuple[str, ...]]  # The tokens that receive visual features.
    stop_tokens: ClassVar[tuple[str, ...]]  # The tokens that end an answer.
    # Markers that a user must not be able to type as tokens. Those that the tokenizer flags as special, or that the
    # template writes, are escaped anyway and need not be listed.
    markers: ClassVar[tuple[str, ...]] = ()

    def __init__(self, folder: Path) -> None:
        self.processor = self.load_processor(folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)  # Isaac has only a tokenizer.
        self.own_template = self.processor.chat_template or self.tokenizer.chat_template
        self.template = self.own_template or self.write_missing_template()
        if not self.template:
            raise UserError(f"{folder} has no chat template. Copy chat_template.jinja from the base model into it.")
        reserved_strings = self.placeholders + self.slot_tokens + self.markers
        self.safe_tokenizer = SafeTokenizer(self.tokenizer, str(self.template), reserved_strings)
        self.slot_ids = self.safe_tokenizer.find_ids(self.slot_tokens)
        # This may hold None, which matches no token. Leave that out before using the ids as indices.
        self.stop_ids = self.safe_tokenizer.find_ids(self.stop_tokens) | _read_eos_ids(folder)

    def build(self, turns: Sequence[Turn], visuals: Sequence[Visual], system: str = "") -> Prompt:
        """Return the prompt for a conversation. `visuals` are the media of all turns, in order."""
        messages = self.build_messages(turns, visuals, system)
        layouts = [part for message in messages for part in message.parts if isinstance(part, Layout)]
        text = self._expand_placeholders(self.render(messages), layouts)
        ids = self.safe_tokenizer.encode(text)
        slots = [index for index, token in enumerate(ids) if token in self.slot_ids]
        expected_slots = sum(visual.layout.visual_tokens for visual in visuals)
        if len(slots) != expected_slots:
            raise UserError(
                f"This checkpoint's tokenizer gave {len(slots)} visual tokens where its settings call for "
                f"{expected_slots}. Copy the base model's tokenizer and processor files into it."
            )
        return Prompt(
            ids=ids,
            visuals=tuple(visuals),
            slots=slots,
            reasoning_open=text.rstrip().endswith("<think>"),
            bidirectional_prefix=self.measure_bidirectional_prefix(ids),
            system=system,
        )

    def format_for_display(self, ids: Sequence[int]) -> str:
        """Return a prompt as text. A run of slots, or of equal rows of them, is written once with its count."""
        decode = self.tokenizer.backend_tokenizer.decode
        pieces = []
        for is_slot, run in groupby(ids, key=lambda token: token in self.slot_ids):
            tokens = list(run)
            if is_slot:
                slot = decode(tokens[:1], skip_special_tokens=False)
                pieces.append(f"⟨{slot} × {len(tokens):,}⟩")
            else:
                pieces.append(decode(tokens, skip_special_tokens=False))
        return _REPEATED_ROWS.sub(_collapse_rows, "".join(pieces))

    @cached_property
    def moves_media_to_front(self) -> bool:
        """Whether the chat template writes a message's pictures before its text, wherever they stood."""
        text = {"type": "text", "text": "Look."}
        image = {"type": "image", "image": Image.new("RGB", (32, 32))}
        text_first = self.apply_chat_template([{"role": "user", "content": [text, image]}], tokenize=False)
        image_first = self.apply_chat_template([{"role": "user", "content": [image, text]}], tokenize=False)
        return text_first == image_first

    def load_processor(self, folder: Path) -> Any:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False)

    def write_missing_template(self) -> str | None:
        """Return a template for a checkpoint that is released without one, or None if it should have had one."""
        return None

    def build_messages(self, turns: Sequence[Turn], visuals: Sequence[Visual], system: str) -> list[Message]:
        """Return the conversation as the messages that this family's template takes, with their text escaped."""
        return build_messages(turns, visuals, system, self.safe_tokenizer.escape_special, self.build_visual_parts)

    def build_visual_parts(self, layout: Layout) -> list[MessagePart]:
        """Return the parts of a message that stand for one input."""
        return build_visual_parts(layout)

    def render(self, messages: list[Message]) -> str:
        """Return the messages as the chat template writes them, with a placeholder for each layout."""
        # Content is always a list of typed parts, since some templates silently drop a plain string.
        chat = [
            {"role": message.role, "content": [_to_template_part(part) for part in message.parts]}
            for message in messages
        ]
        return self.apply_chat_template(chat, tokenize=False)

    def apply_chat_template(self, chat: list[Json], **options: Any) -> Any:
        """Call the processor's method of this name, with the tokenizer's template if the processor has none."""
        # None lets the processor choose. SmolVLM2's, for one, swaps in another template for video.
        template = None if self.processor.chat_template else self.template
        return self.processor.apply_chat_template(chat, chat_template=template, add_generation_prompt=True, **options)

    def expand_placeholder(self, layout: Layout) -> str:
        """Return the markers and slots that replace one placeholder."""
        raise NotImplementedError

    def measure_bidirectional_prefix(self, ids: list[int]) -> int:
        """Return `Prompt.bidirectional_prefix`, which is 0 for a model whose attention is causal throughout."""
        return 0

    def _expand_placeholders(self, text: str, layouts: Sequence[Layout]) -> str:
        any_placeholder = "|".join(re.escape(placeholder) for placeholder in self.placeholders)
        expanded, *texts_after = re.split(any_placeholder, text)
        if len(texts_after) != len(layouts):
            raise UserError(
                f"This checkpoint's chat template wrote {len(texts_after)} placeholders for {len(layouts)} inputs. "
                "Copy the base model's chat template into it."
            )
        for layout, text_after in zip(layouts, texts_after, strict=True):
            expanded += self.expand_placeholder(layout) + text_after
        return expanded


def _read_eos_ids(folder: Path) -> set[Any]:
    """Return the ids that generation_config.json says end an answer. The set holds None if it names none."""
    eos = read_json(folder / "generation_config.json").get("eos_token_id")
    return set(eos) if isinstance(eos, list) else {eos}


def _to_template_part(part: MessagePart) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "video" if part.is_video else "image"}


def _collapse_rows(match: re.Match[str]) -> str:
    all_rows, one_row = match[0], match[1]
    return f"⟨{one_row} × {len(all_rows) // len(one_row)}⟩"
