from transformers.video_utils import VideoMetadata

from vlmdemo.families.layout import Layout
from vlmdemo.families.prompt import Part, Prompter


class Idefics3Prompter(Prompter):
    placeholders = ("<image>", "<video>")
    slot_tokens = ("<image>",)
    stop_tokens = ("<end_of_utterance>",)
    markers = ("<global-img>", *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)))

    def parts(self, layout: Layout) -> list[Part]:
        # This template joins parts with nothing, so each still gets a line of its own.
        parts = super().parts(layout)
        if not layout.stills:
            return parts
        return [each for part in parts for each in ((part, "\n") if isinstance(part, Layout) else (part,))]

    def expand(self, layout: Layout) -> str:
        if layout.is_video:
            metadata = VideoMetadata(**layout.video_metadata)
            return self.processor.replace_video_token({"video_metadata": [metadata]}, 0)
        rows, columns = layout.tiling if len(layout.crops) > 1 else (0, 0)
        return self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)


PROMPTER = Idefics3Prompter
