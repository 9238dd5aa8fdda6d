import math

from vlmdemo.families.files import Json
from vlmdemo.families.idefics3.layout import Idefics3Geometry
from vlmdemo.families.idefics3.prompt import Idefics3Prompter
from vlmdemo.families.synthetic import NORMALIZATION, SyntheticCheckpoint


class Idefics3Synthetic(SyntheticCheckpoint):
    special_tokens = (
        *("<|im_start|>", "<|begin_of_text|>", "<fake_token_around_image>", "<image>", "<end_of_utterance>"),
        *Idefics3Prompter.markers,
    )
    eos = "<end_of_utterance>"

    @property
    def template(self) -> str:
        """Like the released ones, it writes nothing for content that is a plain string."""
        bos = "<|begin_of_text|>" if self.geometry.tile == Idefics3Geometry.tile else "<|im_start|>"  # SmolVLM's
        return bos + (
            "{% for turn in messages %}{{ turn.role | title }}:{{ ' ' if turn.content[0].type != 'image' }}"
            "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
            "{{ '<end_of_utterance>\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
        )

    def build_settings(self) -> dict[str, Json]:
        geometry = self.geometry
        name, patch = "SmolVLM" if geometry.has_video else "Idefics3", 16 if geometry.tile == 512 else 14
        image = NORMALIZATION | {
            "processor_class": f"{name}Processor",
            "image_processor_type": f"{name}ImageProcessor",
            "max_image_size": {"longest_edge": geometry.tile},
            "size": {"longest_edge": geometry.longest_edge},
            "resample": 1,
        }
        if geometry.has_video:
            size = {"longest_edge": geometry.tile}
            image["video_sampling"] = {"fps": geometry.fps, "max_frames": geometry.max_frames, "video_size": size}
        return {
            "config.json": {
                "model_type": name.lower(),
                "text_config": self.text_config() | {"model_type": "llama"},
                "vision_config": self.vision_config() | {"image_size": geometry.tile, "patch_size": patch},
                "scale_factor": geometry.tile // patch // math.isqrt(geometry.tile_tokens),
                "image_token_id": self.get_token_id("<image>"),
                "pad_token_id": self.get_token_id(self.eos),
                "tie_word_embeddings": False,
                "use_cache": not geometry.has_video,  # as released
            },
            "preprocessor_config.json": image,
            "processor_config.json": {"processor_class": f"{name}Processor", "image_seq_len": geometry.tile_tokens},
        }


SYNTHETIC = Idefics3Synthetic
