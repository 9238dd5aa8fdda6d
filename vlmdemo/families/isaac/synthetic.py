"""The settings file and the chat template of a synthetic Isaac checkpoint."""

from vlmdemo.families.files import Json
from vlmdemo.families.synthetic import DROP_PAST_REASONING, SyntheticCheckpoint


class IsaacSynthetic(SyntheticCheckpoint):
    special_tokens = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|image_pad|>")

    @property
    def template(self) -> str:
        """The chat template. Like the released one, it writes nothing for content that is not a plain string."""
        return (
            "{% for turn in messages %}{% set text = turn.content if turn.content is string else '' %}"
            + DROP_PAST_REASONING
            + "{{ '<|im_start|>' ~ turn.role ~ '\n' ~ text ~ '<|im_end|>\n' }}"
            "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
        )

    def build_settings(self) -> dict[str, Json]:
        geometry = self.geometry
        vision_config = {
            **self.build_vision_config(),
            "patch_size": geometry.patch,
            "num_patches": 256,  # This is the size of the table of positions, and no limit on a picture.
            "pixel_shuffle_scale_factor": geometry.shuffle,
        }
        return {
            "config.json": {
                "model_type": "isaac",
                "auto_map": {"AutoConfig": "modular_isaac.IsaacConfig"},
                "text_config": self.build_text_config(),
                "vision_config": vision_config,
                "max_sequence_length": geometry.context,
                "pixel_shuffle_scale": geometry.shuffle,
                "vision_min_num_patches": geometry.min_patches,
                "vision_max_num_patches": geometry.max_patches,
            }
        }


SYNTHETIC = IsaacSynthetic
