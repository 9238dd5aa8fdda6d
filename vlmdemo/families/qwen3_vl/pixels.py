"""Qwen3-VL's preprocessing, through its transformers processors.

A tower input is a whole picture or a pair of frames. Its "pixels" are [patches, channels * frames * side * side],
where the patches of one token follow each other. Its "grid" is [1, 3]: the patches in time, down and across.
"""

from collections.abc import Iterator

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers import BaseVideoProcessor
from transformers.image_utils import SizeDict

from vlmdemo.families.layout import Layout
from vlmdemo.families.pixels import Pixels, TowerInput
from vlmdemo.families.qwen3_vl.layout import build_size_option


class Qwen3VLPixels(Pixels):
    def preprocess_image(self, image: Image.Image, layout: Layout) -> Iterator[TowerInput]:
        size = build_size_option([layout.setting], self.geometry.image_area)
        inputs = self.processor.image_processor(images=[image], size=size, return_tensors="pt")
        yield {"pixels": inputs["pixel_values"], "grid": inputs["image_grid_thw"]}

    def preprocess_frames(self, frames: list[Image.Image], layout: Layout) -> TowerInput:
        # The tower never looks across pairs of frames, so each pair is processed alone. The size depends on the whole
        # clip, though, so we resize to the layout's size here and keep the processor from choosing one.
        processor = self.processor.video_processor
        width, height = layout.resized
        pair = torch.stack([pil_to_tensor(frame) for frame in frames])  # [frames, channels, height, width]
        pair = BaseVideoProcessor.resize(processor, pair, SizeDict(height=height, width=width), processor.resample)
        inputs = processor(
            videos=[pair],
            do_resize=False,
            do_sample_frames=False,
            cap_pixels_per_frame=False,
            input_data_format="channels_first",
            return_tensors="pt",
        )
        return {"pixels": inputs["pixel_values_videos"], "grid": inputs["video_grid_thw"]}

    def unpatchify(self, pixels: Tensor, layout: Layout) -> Tensor:
        width, height = layout.resized
        grid = layout.grids[0]
        merge = self.geometry.merge
        side = self.geometry.patch
        # [token row, token column, patch row, patch column, channel, frame, pixel row, pixel column]
        blocks = pixels.view(grid.rows, grid.columns, merge, merge, 3, -1, side, side)
        # [frame, channel, token row, patch row, pixel row, token column, patch column, pixel column]
        blocks = blocks.permute(5, 4, 0, 2, 6, 1, 3, 7)
        frames = blocks.reshape(-1, 3, height, width)
        return frames if layout.is_video else frames[:1]  # An image goes in as two equal frames.


PIXELS = Qwen3VLPixels
