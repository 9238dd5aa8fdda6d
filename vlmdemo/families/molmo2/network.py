from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, Molmo2ForConditionalGeneration
from transformers.masking_utils import create_causal_mask

from vlmdemo.families.molmo2.layout import Molmo2Geometry
from vlmdemo.families.molmo2.prequantized import expanded_fp8, fused_rows, unfused_tensors
from vlmdemo.families.network import Network, load_whole
from vlmdemo.families.pixels import TowerInput
from vlmdemo.families.prequantized import is_bitsandbytes


class Molmo2Network(Network):
    geometry: Molmo2Geometry
    lean_layer_classes = ("Molmo2DecoderLayer",)

    @classmethod
    def from_pretrained(cls, folder: Path, **options: Any) -> Any:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if is_bitsandbytes(folder):
            tensors = unfused_tensors(folder)
            config = cls.bitsandbytes_config(folder, tensors)
        elif stated := vars(config).pop("quantization_config", None):  # FP8, since other formats are refused earlier
            tensors = expanded_fp8(folder, stated.get("weight_block_size"), options["dtype"])
            options.pop("quantization_config", None)
        else:
            return super().from_pretrained(folder, **options)
        return load_whole(Molmo2ForConditionalGeneration, None, config=config, state_dict=tensors, **options)

    @classmethod
    def convert_adapter_tensors(cls, model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A fused layer's parts share its first matrix, and each takes its own rows of the second."""
        split = {}
        for name, tensor in super().convert_adapter_tensors(model, tensors).items():
            fused, parts = next((each for each in fused_rows(model.config).items() if each[0] in name), ("", {}))
            if not fused:
                split[name] = tensor
                continue
            pieces = [tensor] * len(parts) if ".lora_A." in name else tensor.split(list(parts.values()))
            split |= {name.replace(fused, part): piece for part, piece in zip(parts, pieces, strict=True)}
        return split

    def run_tower(self, runs: list[TowerInput]) -> list[Tensor]:
        crops = self.on_device(torch.stack([run["pixels"] for run in runs]))
        states = self.model.model.vision_tower(crops, output_hidden_states=True).hidden_states
        layers = self.model.config.adapter_config.vision_feature_layer
        return list(torch.cat([self.on_device(states[layer + 1 if layer >= 0 else layer]) for layer in layers], dim=-1))

    def pool_tokens(self, outputs: list[Tensor], last: TowerInput) -> Tensor | None:
        if "pooling" not in last:  # tokens are pooled across the crops' borders, so none is complete before the last
            return None
        projector = self.model.model.multi_modal_projector
        return projector(torch.stack(outputs), self.on_device(last["pooling"])).last_hidden_state

    def list_rotary_embeddings(self) -> list[Any]:
        model = self.language_model
        return [model.rotary_emb if kind == "scaled" else model.rotary_emb_unscaled for kind in model.rope_types]

    def insert(self, embeddings: Tensor, ids: Tensor, slots: Tensor, features: Tensor, cache: Any) -> dict[str, Any]:
        embeddings[slots] += features
        # All media tokens, delimiters too, see each other in both directions; labels and times stay causal.
        media_ids = torch.tensor([id for id in self.processor.image_token_ids if id is not None], device=ids.device)
        blocks = torch.where(torch.isin(ids, media_ids), 0, -1).to(embeddings.device)
        mask = create_causal_mask(
            config=self.language_model.config,
            inputs_embeds=embeddings[None],
            attention_mask=None,
            cache=cache,
            block_sequence_ids=blocks[None],
        )
        return {"attention_mask": mask}


NETWORK = Molmo2Network
