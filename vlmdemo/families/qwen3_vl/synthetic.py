from vlmdemo.families.files import Json
from vlmdemo.families.synthetic import DROP_PAST_REASONING, NORMALIZATION, SyntheticCheckpoint


class Qwen3VLSynthetic(SyntheticCheckpoint):
    special_tokens = (
        *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
        *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    )

    @property
    def template(self) -> str:
        answer = "<|im_start|>assistant\n" + ("<think>\n" if self.thinks else "")
        return (
            "{% for turn in messages %}{% set text %}{% for part in turn.content %}"
            "{{ part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
            "{% endfor %}{% endset %}"
            + (DROP_PAST_REASONING if self.thinks else "")
            + "{{ '<|im_start|>' ~ turn.role ~ '\n' ~ text ~ '<|im_end|>\n' }}{% endfor %}"
            + f"{{{{ '{answer}' if add_generation_prompt }}}}"
        )

    def build_settings(self) -> dict[str, Json]:
        geometry, tower, decoder = self.geometry, self.tower, self.decoder
        kind = "qwen3_vl_moe" if decoder.experts else "qwen3_vl"
        spatial = decoder.head_dim * 5 // 32
        sections = [decoder.head_dim // 2 - 2 * spatial, spatial, spatial]
        text = self.text_config() | {
            "model_type": f"{kind}_text",
            "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": sections},
        }
        if decoder.experts:
            active = min(8, decoder.experts // 2)
            text |= {
                "num_experts": decoder.experts,
                "num_experts_per_tok": active,
                "moe_intermediate_size": decoder.mlp,
            }
        vision = {
            "model_type": kind,
            "depth": tower.layers,
            "hidden_size": tower.width,
            "intermediate_size": tower.mlp,
            "num_heads": tower.heads,
            "out_hidden_size": decoder.width,
            "deepstack_visual_indexes": sorted({max(tower.layers * quarter // 4 - 1, 0) for quarter in (1, 2, 3)}),
            "patch_size": geometry.patch,
            "spatial_merge_size": geometry.merge,
            "temporal_patch_size": geometry.frames_per_group,
        }

        def processor(area: tuple[int, int]) -> Json:
            return NORMALIZATION | {
                "processor_class": "Qwen3VLProcessor",
                "size": {"shortest_edge": area[0], "longest_edge": area[1]},
                "patch_size": geometry.patch,
                "merge_size": geometry.merge,
                "temporal_patch_size": geometry.frames_per_group,
            }

        return {
            "config.json": {
                "model_type": kind,
                "text_config": text,
                "vision_config": vision,
                "tie_word_embeddings": decoder.tied,
                "image_token_id": self.get_token_id("<|image_pad|>"),
                "video_token_id": self.get_token_id("<|video_pad|>"),
                "vision_start_token_id": self.get_token_id("<|vision_start|>"),
                "vision_end_token_id": self.get_token_id("<|vision_end|>"),
            },
            "preprocessor_config.json": processor(geometry.image_area)
            | {"image_processor_type": "Qwen2VLImageProcessorFast"},
            "video_preprocessor_config.json": processor(geometry.video_area)
            | {"video_processor_type": "Qwen3VLVideoProcessor"},
        }


SYNTHETIC = Qwen3VLSynthetic
