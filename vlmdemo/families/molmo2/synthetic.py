"""The settings files and the chat template of a synthetic Molmo2 checkpoint."""

from PIL import Image

from vlmdemo.families.files import Json
from vlmdemo.families.synthetic import NORMALIZATION, SyntheticCheckpoint


class Molmo2Synthetic(SyntheticCheckpoint):
    special_tokens = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
    tokens_past_vocabulary = (
        "<im_start>",
        "<im_end>",
        "<im_patch>",
        "<im_col>",
        "<low_res_im_start>",
        "<|image|>",
        "<im_low>",
        "<frame_start>",
        "<frame_end>",
        "<|video|>",
    )

    @property
    def template(self) -> str:
        write_all_media = (
            # When vLLM starts, it tries the template on messages whose content is a plain string.
            "{% set parts = messages | map(attribute='content') | reject('string') | sum(start=[]) %}"
            "{% set kinds = parts | map(attribute='type') | list %}"
            "{% set images = kinds.count('image') %}"
            "{% for at in range(images) %}{{ 'Image ' ~ loop.index if images > 1 }}<|image|>{% endfor %}"
            "{{ '<|video|>' * kinds.count('video') }}"
        )
        write_turns = (
            "{% for turn in messages %}"
            "{{ raise_exception('Roles must alternate.') if turn.role != loop.cycle('user', 'assistant') }}"
            # vLLM passes content as parts only to a template that loops over them, as the released one does.
            "{% set text %}{% for part in turn.content if part.type == 'text' %}"
            "{{ ' ' if not loop.first }}{{ part.text }}{% endfor %}{% endset %}"
            # The space before a past answer is in the released template too.
            "{{ (' ' if turn.role == 'assistant') ~ '<|im_start|>' ~ turn.role ~ '\n' ~ text ~ '<|im_end|>\n' }}"
            "{% endfor %}"
        )
        return write_all_media + write_turns + "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"

    def build_settings(self) -> dict[str, Json]:
        """Return the settings files of the model and of its processors for images and video, by file name."""
        geometry = self.geometry
        shared_settings = {
            **NORMALIZATION,
            "processor_class": "Molmo2Processor",
            "size": {"height": geometry.crop, "width": geometry.crop},
            "patch_size": geometry.patch,
            "resample": Image.Resampling.BILINEAR.value,
        }
        return {
            "config.json": self._build_model_config(),
            "preprocessor_config.json": {
                **shared_settings,
                "image_processor_type": "Molmo2ImageProcessor",
                "max_crops": geometry.max_crops,
                "overlap_margins": geometry.margins,
                "pooling_size": geometry.pooling,
            },
            "video_preprocessor_config.json": {
                **shared_settings,
                "video_processor_type": "Molmo2VideoProcessor",
                "do_resize": True,
                "do_rescale": True,
                "do_normalize": True,
                "pooling_size": geometry.video_pooling,
                "max_fps": geometry.fps,
                "num_frames": geometry.max_frames,
            },
            "processor_config.json": {
                "processor_class": "Molmo2Processor",
                "use_single_crop_col_tokens": False,
                "use_frame_special_tokens": False,
            },
        }

    def _build_model_config(self) -> Json:
        """Return the contents of config.json, which describes the decoder, the tower and the adapter."""
        tower = self.tower
        # The tower and the "adapter", which pools patches into tokens, have attention of the same shape.
        attention = {
            "model_type": "molmo2",
            "hidden_size": tower.width,
            "num_attention_heads": tower.heads,
            "num_key_value_heads": tower.heads,
            "head_dim": tower.width // tower.heads,
        }
        # The releases take features from the third and the ninth layer from the end, which a tiny tower lacks.
        feature_layers = [-3, -9] if tower.layers >= 9 else [-2, -3]
        return {
            "model_type": "molmo2",
            "auto_map": {"AutoConfig": "configuration_molmo2.Molmo2Config"},
            "dtype": "float32",
            "text_config": self.build_text_config() | {"model_type": "molmo2_text", "additional_vocab_size": 128},
            "vit_config": self.build_vision_config() | attention | {"image_patch_size": self.geometry.patch},
            "adapter_config": {
                **attention,
                "intermediate_size": self.decoder.mlp,
                "text_hidden_size": self.decoder.width,
                "vit_layers": feature_layers,  # transformers loads this as `vision_feature_layer`.
            },
            "image_start_token_id": self.get_token_id("<im_start>"),
            "image_end_token_id": self.get_token_id("<im_end>"),
            "image_patch_id": self.get_token_id("<im_patch>"),
            "low_res_image_start_token_id": self.get_token_id("<low_res_im_start>"),
            "frame_start_token_id": self.get_token_id("<frame_start>"),
            "frame_end_token_id": self.get_token_id("<frame_end>"),
        }


SYNTHETIC = Molmo2Synthetic
