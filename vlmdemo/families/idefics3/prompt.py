"""The prompt of Idefics3 and SmolVLM. Their processor writes the markers and slots for each placeholder."""

from transformers.video_utils import VideoMetadata

from vlmdemo.families.layout import Layout
from vlmdemo.families.prompt import MessagePart, Prompter

# SmolVLM's tokenizer has a marker for each tile of up to 6 × 6.
_TILE_MARKERS = tuple(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7))


class Idefics3Prompter(Prompter):
    placeholders = ("<image>", "<video>")
    slot_tokens = ("<image>",)
    stop_tokens = ("<end_of_utterance>",)
    markers = ("<global-img>", *_TILE_MARKERS)

    def build_visual_parts(self, layout: Layout) -> list[MessagePart]:
        # This template puts nothing between parts, so we end each still with a line break.
        parts: list[MessagePart] = []
        for part in super().build_visual_parts(layout):
            parts.append(part)
            if layout.stills and isinstance(part, Layout):
                parts.append("\n")
        return parts

    def expand_placeholder(self, layout: Layout) -> str:
        # The processor's methods take its outputs for a batch, and the index of one input in it.
        if layout.is_video:
            metadata = VideoMetadata(**layout.video_metadata)
            return self.processor.replace_video_token({"video_metadata": [metadata]}, 0)
        # To the processor, a picture that is not split has 0 rows and 0 columns.
        rows, columns = layout.tiling if len(layout.crops) > 1 else (0, 0)
        return self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)


PROMPTER = Idefics3Prompter
