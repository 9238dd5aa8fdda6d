"""The settings files and the chat template of a synthetic Qwen3-VL checkpoint."""

from vlmdemo.families.files import Json
from vlmdemo.families.synthetic import DROP_PAST_REASONING, NORMALIZATION, SyntheticCheckpoint

_MAX_ACTIVE_EXPERTS = 8


class Qwen3VLSynthetic(SyntheticCheckpoint):
    special_tokens = (
        "<|endoftext|>",
        "<|im_start|>",
        "<|im_end|>",
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|video_pad|>",
    )

    @property
    def template(self) -> str:
        set_text = (
            "{% set text %}{% for part in turn.content %}"
            "{{ part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
            "{% endfor %}{% endset %}"
        )
        write_turn = "{{ '<|im_start|>' ~ turn.role ~ '\n' ~ text ~ '<|im_end|>\n' }}"
        answer_opening = "<|im_start|>assistant\n"
        if self.thinks:
            set_text += DROP_PAST_REASONING
            answer_opening += "<think>\n"
        write_turns = "{% for turn in messages %}" + set_text + write_turn + "{% endfor %}"
        return write_turns + "{{ '" + answer_opening + "' if add_generation_prompt }}"

    @property
    def _model_type(self) -> str:
        return "qwen3_vl_moe" if self.decoder.experts else "qwen3_vl"

    def build_settings(self) -> dict[str, Json]:
        """Return the settings files of the model and of its processors for images and video, by file name."""
        return {
            "config.json": {
                "model_type": self._model_type,
                "text_config": self.build_text_config(),
                "vision_config": self.build_vision_config(),
                "tie_word_embeddings": self.decoder.tied,
                "image_token_id": self.get_token_id("<|image_pad|>"),
                "video_token_id": self.get_token_id("<|video_pad|>"),
                "vision_start_token_id": self.get_token_id("<|vision_start|>"),
                "vision_end_token_id": self.get_token_id("<|vision_end|>"),
            },
            "preprocessor_config.json": {
                **self._build_processor_settings(self.geometry.image_area),
                "image_processor_type": "Qwen2VLImageProcessorFast",
            },
            "video_preprocessor_config.json": {
                **self._build_processor_settings(self.geometry.video_area),
                "video_processor_type": "Qwen3VLVideoProcessor",
            },
        }

    def build_text_config(self) -> Json:
        decoder = self.decoder
        # The rotary frequencies are shared among time, rows and columns in the released ratio of 24 : 20 : 20.
        frequency_count = decoder.head_dim // 2
        spatial_frequencies = frequency_count * 20 // (24 + 20 + 20)
        time_frequencies = frequency_count - 2 * spatial_frequencies
        sections = [time_frequencies, spatial_frequencies, spatial_frequencies]
        config = super().build_text_config()
        config["model_type"] = f"{self._model_type}_text"
        config["rope_scaling"] = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": sections}
        if decoder.experts:
            config["num_experts"] = decoder.experts
            config["num_experts_per_tok"] = min(_MAX_ACTIVE_EXPERTS, decoder.experts // 2)
            config["moe_intermediate_size"] = decoder.mlp
        return config

    def build_vision_config(self) -> Json:
        tower = self.tower
        # DeepStack takes the layers that end the tower's first three quarters, as in the 2B release. Other releases
        # may take other layers, which makes no difference with random weights.
        deepstack_layers = {max(tower.layers * quarter // 4 - 1, 0) for quarter in (1, 2, 3)}
        return {
            "model_type": self._model_type,
            "depth": tower.layers,
            "hidden_size": tower.width,
            "intermediate_size": tower.mlp,
            "num_heads": tower.heads,
            "out_hidden_size": self.decoder.width,
            "deepstack_visual_indexes": sorted(deepstack_layers),
            "patch_size": self.geometry.patch,
            "spatial_merge_size": self.geometry.merge,
            "temporal_patch_size": self.geometry.frames_per_group,
        }

    def _build_processor_settings(self, area_range: tuple[int, int]) -> Json:
        """Return the settings that the image processor and the video processor have in common."""
        min_area, max_area = area_range
        return {
            **NORMALIZATION,
            "processor_class": "Qwen3VLProcessor",
            "size": {"shortest_edge": min_area, "longest_edge": max_area},
            "patch_size": self.geometry.patch,
            "merge_size": self.geometry.merge,
            "temporal_patch_size": self.geometry.frames_per_group,
        }


SYNTHETIC = Qwen3VLSynthetic
