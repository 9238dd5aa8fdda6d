"""Molmo2's network."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, Molmo2ForConditionalGeneration
from transformers.masking_utils import create_causal_mask

from vlmdemo.families.molmo2.layout import Molmo2Geometry
from vlmdemo.families.molmo2.prequantized import describe_fused_layers, load_dequantized_fp8, load_unfused_bitsandbytes
from vlmdemo.families.network import Network, load_all_weights
from vlmdemo.families.pixels import TowerInput
from vlmdemo.families.prequantized import is_bitsandbytes

# The values of transformers' `block_sequence_ids`. Tokens of one block attend to each other in both directions.
_MEDIA_BLOCK = 0
_NO_BLOCK = -1


class Molmo2Network(Network):
    geometry: Molmo2Geometry
    lean_layer_classes = ("Molmo2DecoderLayer",)

    @classmethod
    def from_pretrained(cls, folder: Path, **options: Any) -> Any:
        """Load the model. We read a quantized checkpoint's tensors ourselves, since transformers cannot split them."""
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if is_bitsandbytes(folder):
            tensors = load_unfused_bitsandbytes(folder)
            config = cls.read_bitsandbytes_config(folder, tensors)
        elif vars(config).get("quantization_config"):  # FP8, as engine/checkpoints/ refuses any other kind.
            # The weights will no longer be quantized, so transformers must not be told that they are.
            fp8_config = vars(config).pop("quantization_config")
            options.pop("quantization_config", None)
            tensors = load_dequantized_fp8(folder, fp8_config.get("weight_block_size"), options["dtype"])
        else:
            return super().from_pretrained(folder, **options)
        return load_all_weights(Molmo2ForConditionalGeneration, None, config=config, state_dict=tensors, **options)

    @classmethod
    def convert_adapter_tensors(cls, model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Rename a LoRA adapter's tensors, and split those of a fused layer among the layers that it became."""
        fused_layers = describe_fused_layers(model.config)
        converted = {}
        for name, tensor in super().convert_adapter_tensors(model, tensors).items():
            fused_name = next((layer for layer in fused_layers if layer in name), None)
            if fused_name is None:
                converted[name] = tensor
                continue
            rows_by_part = fused_layers[fused_name]
            if ".lora_A." in name:  # [rank, inputs], which all parts share
                pieces = [tensor] * len(rows_by_part)
            else:  # [outputs, rank], of which each part takes its own rows
                pieces = list(tensor.split(list(rows_by_part.values())))
            for part_name, piece in zip(rows_by_part, pieces, strict=True):
                converted[name.replace(fused_name, part_name)] = piece
        return converted

    def run_tower(self, inputs: list[TowerInput]) -> list[Tensor]:
        crops = torch.stack([tower_input["pixels"] for tower_input in inputs])  # [crops, patches, values in a patch]
        output = self.model.model.vision_tower(self.move_to_model(crops), output_hidden_states=True)
        layer_outputs = []
        # In Molmo2's config, the "adapter" is the projector that pools patches into tokens. It is unrelated to LoRA.
        for layer in self.model.config.adapter_config.vision_feature_layer:
            index = layer + 1 if layer >= 0 else layer  # The first hidden state is the embedding, and no layer's.
            layer_outputs.append(self.move_to_model(output.hidden_states[index]))  # [crops, patches, tower width]
        return list(torch.cat(layer_outputs, dim=-1))

    def pool_tokens(self, outputs: list[Tensor], last_input: TowerInput) -> Tensor | None:
        # Tokens are pooled across the borders of crops, so none is complete before a picture's last crop.
        if "pooling" not in last_input:
            return None
        patch_states = torch.stack(outputs)  # [crops, patches, feature layers * tower width]
        pooling = self.move_to_model(last_input["pooling"])  # [tokens, patches in a token]
        return self.model.model.multi_modal_projector(patch_states, pooling).last_hidden_state

    def list_rotary_embeddings(self) -> list[Any]:
        # In the release that is built on Olmo, only some layers scale their rotary embedding.
        model = self.language_model
        return [model.rotary_emb if kind == "scaled" else model.rotary_emb_unscaled for kind in model.rope_types]

    def insert_features(
        self, embeddings: Tensor, ids: Tensor, slots: Tensor, features: Tensor, cache: Any
    ) -> dict[str, Any]:
        embeddings[slots] += features  # Molmo2 adds them to the slot token's own embedding.
        # All media tokens, markers included, attend to each other in both directions. Labels and times stay causal.
        media_ids = [token_id for token_id in self.processor.image_token_ids if token_id is not None]
        is_media = torch.isin(ids, torch.tensor(media_ids, device=ids.device))  # [tokens]
        block_ids = torch.where(is_media, _MEDIA_BLOCK, _NO_BLOCK).to(embeddings.device)
        mask = create_causal_mask(
            config=self.language_model.config,
            inputs_embeds=embeddings[None],
            attention_mask=None,
            cache=cache,
            block_sequence_ids=block_ids[None],
        )
        return {"attention_mask": mask}


NETWORK = Molmo2Network
