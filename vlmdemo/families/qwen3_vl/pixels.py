from collections.abc import Iterator

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers import BaseVideoProcessor
from transformers.image_utils import SizeDict

from vlmdemo.families.layout import Layout
from vlmdemo.families.pixels import Pixels, TowerInput


class Qwen3VLPixels(Pixels):
    def preprocess_image(self, image: Image.Image, layout: Layout) -> Iterator[TowerInput]:
        area = {"shortest_edge": min(self.geometry.image_area[0], layout.setting), "longest_edge": layout.setting}
        inputs = self.processor.image_processor(images=[image], size=area, return_tensors="pt")
        yield {"pixels": inputs["pixel_values"], "grid": inputs["image_grid_thw"]}

    def preprocess_frames(self, frames: list[Image.Image], layout: Layout) -> TowerInput:
        # The tower never looks across pairs, but the size depends on the whole clip, so it is set from the layout.
        processor, (width, height) = self.processor.video_processor, layout.resized
        pair = torch.stack([pil_to_tensor(frame) for frame in frames])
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

    def unpatched(self, pixels: Tensor, layout: Layout) -> Tensor:
        (width, height), grid, merge, side = layout.resized, layout.grids[0], self.geometry.merge, self.geometry.patch
        blocks = pixels.view(grid.rows, grid.columns, merge, merge, 3, -1, side, side)
        frames = blocks.permute(5, 4, 0, 2, 6, 1, 3, 7).reshape(-1, 3, height, width)
        return frames if layout.is_video else frames[:1]  # an image goes in as two equal frames


PIXELS = Qwen3VLPixels
