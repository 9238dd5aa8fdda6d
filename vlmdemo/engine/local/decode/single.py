"""The lean step for one sequence on a CPU, with NumPy for the small operations between the matrix products.

For a small model, starting torch's operations on vectors of a few hundred numbers takes a quarter of a step. NumPy
starts them faster. The matrix products and attention, which use all threads, stay with torch.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from vlmdemo.engine.local.decode.lean import LeanLayer, LeanStep, Row
from vlmdemo.families.network import Network

Array = NDArray[np.float32]


def can_step_single(network: Network) -> bool:
    """Return whether this model is in float32 on a CPU, with Llama's own layers, as all the small models are."""
    language_model = network.language_model
    embeddings = language_model.embed_tokens.weight
    has_llama_layers = all(type(layer).__name__ == "LlamaDecoderLayer" for layer in language_model.layers)
    return embeddings.is_cpu and embeddings.dtype == torch.float32 and has_llama_layers


class SingleStep:
    """The forward pass of one token, on the lean step's fused weights."""

    def __init__(self, network: Network, lean: LeanStep) -> None:
        language_model = network.language_model
        self._lean = lean
        self._embeddings = language_model.embed_tokens.weight.numpy()
        self._layers = [_Layer(*pair) for pair in zip(language_model.layers, lean.layers, strict=True)]
        self._final_norm = _Norm(language_model.norm)
        self._head = network.model.lm_head

    def __call__(self, row: Row) -> Tensor:
        """Return the logits, [1, vocabulary]."""
        (rotations,) = self._lean.build_rotations(torch.tensor([row.position]))
        rotation = rotations[0].numpy()
        state = self._embeddings[row.token].copy()
        length = row.kv.length
        with np.errstate(all="ignore"):  # As in torch, an overflow gives infinity or NaN, which the caller reports.
            for layer, buffer in zip(self._layers, row.kv.buffers, strict=True):
                state += layer.attend(state, rotation, buffer.numpy(), length)
                state += layer.apply_mlp(state)
            return self._head(self._final_norm(state))


class _Layer:
    """One decoder layer. Its methods take the hidden state, [width], and return what is to be added to it."""

    def __init__(self, module: Any, lean_layer: LeanLayer) -> None:
        self._lean = lean_layer
        self._attention_norm = _Norm(module.input_layernorm)
        self._mlp_norm = _Norm(module.post_attention_layernorm)

    def attend(self, state: Array, rotation: Array, cache: Array, length: int) -> Array:
        """Write the token into the cache, [2 (keys, values), KV heads, capacity, head size], and attend to it all."""
        layer = self._lean
        heads = layer.qkv_proj(self._attention_norm(state)).numpy().reshape(-1, layer.head_size)
        queries_and_keys = heads[: -layer.kv_heads].dot(rotation)
        cache[0, :, length] = queries_and_keys[layer.query_heads :]
        cache[1, :, length] = heads[-layer.kv_heads :]

        # Query heads that share a KV head pose as several queries of one head, so its keys are never copied.
        queries = queries_and_keys[: layer.query_heads].reshape(1, layer.kv_heads, -1, layer.head_size)
        keys = torch.from_numpy(cache[:1, :, : length + 1])
        values = torch.from_numpy(cache[1:, :, : length + 1])
        attended = scaled_dot_product_attention(torch.from_numpy(queries), keys, values, scale=layer.scale)
        return layer.o_proj(attended.reshape(1, -1)).numpy()[0]

    def apply_mlp(self, state: Array) -> Array:
        gate, up = self._lean.gate_up_proj(self._mlp_norm(state)).numpy().reshape(2, 1, -1)
        activated = up * gate / (1 + np.exp(-gate))  # SiLU of the gate, times the up projection
        return self._lean.down_proj(torch.from_numpy(activated)).numpy()[0]


class _Norm:
    """An RMSNorm that takes a hidden state, [width], and returns a matrix product's input, [1, width]."""

    def __init__(self, module: Any) -> None:
        self._weight = module.weight.numpy()[None]
        self._epsilon = module.variance_epsilon

    def __call__(self, state: Array) -> Tensor:
        mean_square = float(state.dot(state)) / len(state)
        normalized = self._weight * state
        normalized /= math.sqrt(mean_square + self._epsilon)
        return torch.from_numpy(normalized)
