"""The settings files and the chat template of a synthetic Idefics3, SmolVLM or SmolVLM2 checkpoint."""

import math

from PIL import Image

from vlmdemo.families.files import Json
from vlmdemo.families.idefics3.layout import Idefics3Geometry
from vlmdemo.families.idefics3.prompt import Idefics3Prompter
from vlmdemo.families.synthetic import NORMALIZATION, SyntheticCheckpoint


class Idefics3Synthetic(SyntheticCheckpoint):
    special_tokens = (
        "<|im_start|>",
        "<|begin_of_text|>",
        "<fake_token_around_image>",
        "<image>",
        "<end_of_utterance>",
        *Idefics3Prompter.markers,
    )
    eos_token = "<end_of_utterance>"

    @property
    def template(self) -> str:
        """The chat template. Like the released ones, it writes nothing for content that is a plain string."""
        is_idefics3 = self.geometry.tile == Idefics3Geometry.tile  # Every SmolVLM has tiles of another size.
        bos_token = "<|begin_of_text|>" if is_idefics3 else "<|im_start|>"
        return bos_token + (
            "{% for turn in messages %}{{ turn.role | title }}:{{ ' ' if turn.content[0].type != 'image' }}"
            "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
            "{{ '<end_of_utterance>\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
        )

    def build_settings(self) -> dict[str, Json]:
        """Return the settings files by name. They are SmolVLM2's if the geometry has a video input."""
        geometry = self.geometry
        # transformers' SmolVLM classes are for SmolVLM2, which takes video. The first SmolVLM uses Idefics3's.
        class_prefix = "SmolVLM" if geometry.has_video else "Idefics3"
        patch_side = 16 if geometry.tile == 512 else 14  # Only the small SmolVLMs have tiles of 512 pixels.
        image_settings: Json = {
            **NORMALIZATION,
            "processor_class": f"{class_prefix}Processor",
            "image_processor_type": f"{class_prefix}ImageProcessor",
            "max_image_size": {"longest_edge": geometry.tile},
            "size": {"longest_edge": geometry.longest_edge},
            "resample": Image.Resampling.LANCZOS.value,
        }
        if geometry.has_video:
            image_settings["video_sampling"] = {
                "fps": geometry.fps,
                "max_frames": geometry.max_frames,
                "video_size": {"longest_edge": geometry.tile},
            }
        return {
            "config.json": {
                "model_type": class_prefix.lower(),
                "text_config": self.build_text_config() | {"model_type": "llama"},
                "vision_config": self.build_vision_config() | {"image_size": geometry.tile, "patch_size": patch_side},
                "scale_factor": geometry.tile // patch_side // math.isqrt(geometry.tile_tokens),
                "image_token_id": self.get_token_id("<image>"),
                "pad_token_id": self.get_token_id(self.eos_token),
                "tie_word_embeddings": self.decoder.tied,
                "use_cache": not geometry.has_video,  # SmolVLM2 was released with this switched off.
            },
            "preprocessor_config.json": image_settings,
            "processor_config.json": {
                "processor_class": f"{class_prefix}Processor",
                "image_seq_len": geometry.tile_tokens,
            },
        }


SYNTHETIC = Idefics3Synthetic
