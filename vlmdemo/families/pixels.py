"""Preprocessing: from pictures to the tensors that a vision tower gets, and back again. No weights are needed."""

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

# What the tower takes for one crop or one group of frames: "pixels", and whatever else the family needs.
TowerInput = dict[str, Tensor]


@dataclass(frozen=True)
class PreprocessedVisual(Visual):
    """A visual whose tower inputs are made already, so that it can be sent to another process."""

    # These are NumPy arrays, which are pickled by value. torch would pass tensors through shared memory instead.
    tower_inputs: tuple[dict[str, Any], ...] = field(default=(), compare=False, repr=False)

    def get_tower_inputs(self, group: int | None) -> tuple[dict[str, Any], ...]:
        """Return the tower inputs of the group with this index, or all of them for None."""
        if group is None:
            return self.tower_inputs
        inputs_per_group = len(self.tower_inputs) // self.layout.group_count
        return self.tower_inputs[group * inputs_per_group : (group + 1) * inputs_per_group]


class Pixels(ABC):
    """The preprocessing of one checkpoint. Each family has a subclass, which follows the layout that it is given."""

    def __init__(self, processor: Any, geometry: Any) -> None:
        self.processor = processor
        self.geometry = geometry

    def preprocess(self, visual: Visual, group: int | None = None) -> Iterator[TowerInput]:
        """Yield a tower input for each crop of each group of frames, or of only the group with this index."""
        if isinstance(visual, PreprocessedVisual):
            for arrays in visual.get_tower_inputs(group):
                yield {name: torch.from_numpy(array) for name, array in arrays.items()}
        elif isinstance(visual.media, Clip):
            yield from self._preprocess_clip(visual.media, visual.layout, group)
        else:
            yield from self.preprocess_image(visual.layout.pad(visual.media.load()), visual.layout)

    def preprocess_ahead(self, visual: Visual) -> PreprocessedVisual:
        """Return the visual with all its tower inputs made."""
        tower_inputs = []
        for tensors in self.preprocess(visual):
            tower_inputs.append({name: tensor.numpy() for name, tensor in tensors.items()})
        return PreprocessedVisual(
            media=visual.media,
            layout=visual.layout,
            released_tokens=visual.released_tokens,
            pruning=visual.pruning,
            tower_inputs=tuple(tower_inputs),
        )

    def render_pictures(self, visual: Visual, group: int) -> list[Image.Image]:
        """Return what the tower sees of one group: its crops in order, or its frames if they share one input."""
        mean, std = self.get_normalization(visual.layout)
        mean = torch.tensor(mean).view(-1, 1, 1)  # [channels, 1, 1]
        std = torch.tensor(std).view(-1, 1, 1)
        pictures = []
        for tower_input in self.preprocess(visual, group):
            for normalized in self.unpatchify(tower_input["pixels"], visual.layout):  # [channels, height, width]
                values = (normalized * std + mean) * 255
                pictures.append(to_pil_image(values.round().clamp(0, 255).byte()))
        return pictures

    @abstractmethod
    def preprocess_image(self, image: Image.Image, layout: Layout) -> Iterator[TowerInput]:
        """Yield a tower input for each crop of a picture or a still."""

    def preprocess_frames(self, frames: list[Image.Image], layout: Layout) -> TowerInput:
        """Return the tower input for one group of a video's frames. Only a family with a video input needs this."""
        raise NotImplementedError

    @abstractmethod
    def unpatchify(self, pixels: Tensor, layout: Layout) -> Tensor:
        """Rearrange the "pixels" of one tower input as [pictures, channels, height, width], still normalized."""

    def get_normalization(self, layout: Layout) -> tuple[Any, Any]:
        """Return the mean and the standard deviation by which pixels are normalized, for each channel or for all."""
        processor = self.processor.video_processor if layout.is_video else self.processor.image_processor
        return processor.image_mean, processor.image_std

    def _preprocess_clip(self, clip: Clip, layout: Layout, group: int | None) -> Iterator[TowerInput]:
        group_size = layout.frames_per_group
        frame_indices = layout.frames
        if group is not None:
            frame_indices = frame_indices[group * group_size : (group + 1) * group_size]
        pending_frames = []
        for frames_read, frame in enumerate(clip.load_frames(frame_indices), start=1):
            if layout.stills:
                yield from self.preprocess_image(layout.pad(frame), layout)
                continue
            pending_frames.append(layout.pad(frame))
            if len(pending_frames) == group_size or frames_read == len(frame_indices):
                yield self.preprocess_frames(pending_frames, layout)
                pending_frames = []
