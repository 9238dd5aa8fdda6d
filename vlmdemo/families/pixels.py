"""Pictures to the tensors that a vision tower gets, and those tensors back to pictures. No weights are needed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from vlmdemo.families.layout import Layout, Visual
from vlmdemo.media import Clip

TowerInput = dict[str, Tensor]  # what one run of the tower takes: "pixels", and whatever else the family needs


@dataclass(frozen=True)
class PreprocessedVisual(Visual):
    """With its runs made already, to be sent to another process. Arrays, since tensors go through shared memory."""

    runs: tuple[dict[str, Any], ...] = field(default=(), compare=False, repr=False)


class Pixels(ABC):
    def __init__(self, processor: Any, geometry: Any) -> None:
        self.processor, self.geometry = processor, geometry

    def preprocess(self, visual: Visual, group: int | None = None) -> Iterator[TowerInput]:
        """One for each crop of each group of frames, or of the one group named."""
        media, layout = visual.media, visual.layout
        if isinstance(visual, PreprocessedVisual):
            yield from ({name: torch.from_numpy(array) for name, array in run.items()} for run in visual.runs)
            return
        if not isinstance(media, Clip):
            yield from self.preprocess_image(layout.pad(media.load()), layout)
            return
        size, frames = layout.frames_per_group, list[Image.Image]()
        wanted = layout.frames if group is None else layout.frames[group * size : (group + 1) * size]
        for count, frame in enumerate(media.frames(wanted), 1):
            frames.append(layout.pad(frame))
            if layout.stills:
                yield from self.preprocess_image(frames.pop(), layout)
            elif len(frames) == size or count == len(wanted):
                yield self.preprocess_frames(frames, layout)
                frames = []

    def preprocess_ahead(self, visual: Visual) -> PreprocessedVisual:
        runs = tuple({name: tensor.numpy() for name, tensor in run.items()} for run in self.preprocess(visual))
        return PreprocessedVisual(visual.media, visual.layout, visual.released_tokens, visual.pruning, runs)

    def render_pictures(self, visual: Visual, group: int) -> list[Image.Image]:
        """The crops of one group in feeding order, or its frames where they share a run."""
        layout, pictures = visual.layout, []
        mean, deviation = (torch.tensor(values).view(-1, 1, 1) for values in self.normalization(layout))
        for run in self.preprocess(visual, group):
            for view in self.unpatched(run["pixels"], layout):
                pictures.append(to_pil_image(((view * deviation + mean) * 255).round().clamp(0, 255).byte()))
        return pictures

    @abstractmethod
    def preprocess_image(self, image: Image.Image, layout: Layout) -> Iterator[TowerInput]: ...

    def preprocess_frames(self, frames: list[Image.Image], layout: Layout) -> TowerInput:
        """Only families with a video path are asked."""
        raise NotImplementedError

    @abstractmethod
    def unpatched(self, pixels: Tensor, layout: Layout) -> Tensor:
        """A run's pixels as [pictures, channels, height, width]."""

    def normalization(self, layout: Layout) -> tuple[Any, Any]:
        processor = self.processor.video_processor if layout.is_video else self.processor.image_processor
        return processor.image_mean, processor.image_std
