from vlmdemo.families.files import Json
from vlmdemo.families.synthetic import DROP_PAST_REASONING, SyntheticCheckpoint


class IsaacSynthetic(SyntheticCheckpoint):
    special_tokens = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|image_pad|>")

    @property
    def template(self) -> str:
        return (
            "{% for turn in messages %}{% set text = turn.content if turn.content is string else '' %}"
            + DROP_PAST_REASONING
            + "{{ '<|im_start|>' ~ turn.role ~ '\n' ~ text ~ '<|im_end|>\n' }}"
            "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
        )

    def build_settings(self) -> dict[str, Json]:
        geometry = self.geometry
        vision = {"patch_size": geometry.patch, "num_patches": 256, "pixel_shuffle_scale_factor": geometry.shuffle}
        return {
            "config.json": {
                "model_type": "isaac",
                "auto_map": {"AutoConfig": "modular_isaac.IsaacConfig"},
                "text_config": self.text_config(),
                "vision_config": self.vision_config() | vision,
                "max_sequence_length": geometry.context,
                "pixel_shuffle_scale": geometry.shuffle,
                "vision_min_num_patches": geometry.min_patches,
                "vision_max_num_patches": geometry.max_patches,
            }
        }


SYNTHETIC = IsaacSynthetic
