"""The lean step: one forward pass for the language models of all families, in as few operations as possible.

With a single token for each sequence, much of the time goes on starting operations rather than on their arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from vlmdemo.engine.local.linear.fusing import fuse
from vlmdemo.engine.local.reuse.kv import KVCache
from vlmdemo.families.network import Network

# The linear layers that `fuse` knows. Linear4bit is bitsandbytes'.
_LINEAR_CLASSES = {"Linear", "OneDnnLinear", "HalfLinear", "HalfPart", "Int4Linear", "Int8Linear", "Linear4bit"}

# attend(layer_index, queries, new_keys_and_values, scale) stores the new keys and values in that layer's KV cache, and
# returns the attention's output.
#   queries:             [rows, KV heads, query heads for each KV head, head size], as is the output
#   new_keys_and_values: [rows, 2 (keys, values), KV heads, head size]
Attend = Callable[[int, Tensor, Tensor, float], Tensor]
Normalize = Callable[[Tensor], Tensor]


class Row(NamedTuple):
    """One sequence's input to a decode step.

    The step writes the token's keys and values at the index `kv.length`, but leaves that length for the caller to
    advance. So a step that failed can be taken again.
    """

    kv: KVCache
    token: int
    position: int  # For the rotary embedding. Where that has several axes, a text token has the same on each.


def why_not_lean(network: Network) -> str | None:
    """Return what keeps `LeanStep` from reproducing this model's layers, or None if nothing does."""
    language_model = network.language_model
    modules = list(language_model.modules())
    if getattr(language_model.config, "hidden_act", None) != "silu":
        return "its activation is not SiLU"
    if any(hasattr(module, "_hf_hook") for module in modules):  # accelerate's hook, which moves tensors between cards
        return "it is spread over several devices"
    # peft's wrappers have the class names of the layers that they wrap, so they are known by their attributes.
    if any(hasattr(module, "base_layer") or hasattr(module, "original_module") for module in modules):
        return "it has an adapter"
    for layer in language_model.layers:
        if type(layer).__name__ not in network.lean_layer_classes:
            return f"it has a {type(layer).__name__}"
        if getattr(layer.self_attn, "sliding_window", None):
            return "it has sliding-window attention"
        for name, module in layer.named_modules():
            if name.endswith("_proj") and type(module).__name__ not in _LINEAR_CLASSES:
                return f"its {name} is a {type(module).__name__}"
    return None


class LeanStep:
    """The forward pass, on the model's own weights. Building it fuses those weights in place."""

    def __init__(self, network: Network) -> None:
        language_model = network.language_model
        self._network = network
        self._embeddings = language_model.embed_tokens.weight
        self._final_norm = _build_norm(language_model.norm)

        # Layers share their rotary embeddings, of which most models have only one. Each is computed once for a step.
        layer_rotaries = network.list_rotary_embeddings()
        self._rotaries = list(dict.fromkeys(layer_rotaries))
        self.layers = [
            LeanLayer(layer, index, self._rotaries.index(rotary))
            for index, (layer, rotary) in enumerate(zip(language_model.layers, layer_rotaries, strict=True))
        ]

        head_size = language_model.layers[0].self_attn.head_dim
        self._identity = torch.eye(head_size, dtype=self._embeddings.dtype, device=self._embeddings.device)
        self._rotate_half = self._identity.roll(head_size // 2, dims=1)  # x @ this is transformers' rotate_half(x).
        self._rotate_half[head_size // 2 :] *= -1

    def __call__(self, rows: Sequence[Row]) -> Tensor:
        """Return the logits, [rows, vocabulary]. Each row attends to its own cache, with no padding and no mask."""
        caches = [(row.kv.buffers, row.kv.length) for row in rows]
        is_single = len(rows) == 1  # Then the slicing and joining of rows can be left out.

        def attend(layer_index: int, queries: Tensor, new_keys_and_values: Tensor, scale: float) -> Tensor:
            outputs = []
            for index, (buffers, length) in enumerate(caches):
                buffer = buffers[layer_index]  # [2 (keys, values), KV heads, capacity, head size]
                buffer.select(2, length).copy_(new_keys_and_values[index])
                keys, values = buffer.narrow(2, 0, length + 1).chunk(2)
                row_queries = queries if is_single else queries.narrow(0, index, 1)
                outputs.append(scaled_dot_product_attention(row_queries, keys, values, scale=scale))
            return outputs[0] if is_single else torch.cat(outputs)

        tokens, positions, _ = self.upload_inputs(rows)
        return self.forward(tokens, positions, attend)

    def upload_inputs(self, rows: Sequence[Row]) -> Tensor:
        """Return the rows' tokens, positions and write indices as [3, rows] on the device, without waiting for it."""
        inputs = torch.tensor([(row.token, row.position, row.kv.length) for row in rows])
        return inputs.to(self._embeddings.device, non_blocking=self._embeddings.is_cuda).T

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Return the logits, [rows, vocabulary]. `attend` alone knows where the keys and values are kept."""
        states = self._embeddings.index_select(0, tokens)
        rotations = self.build_rotations(positions)
        for layer in self.layers:
            layer.add_attention(states, rotations[layer.rotary_index], attend)
            layer.add_mlp(states)
        return self._network.model.lm_head(self._final_norm(states))

    def build_rotations(self, positions: Tensor) -> list[Tensor]:
        """Return each rotary embedding at these positions as matrices, [rows, head size, head size].

        One product with them does the five operations of `x * cos + rotate_half(x) * sin`, in every layer.
        """
        position_ids = self._network.to_position_ids(positions.expand(self._network.position_axes, -1))
        shape = (len(positions), 1, -1)
        rotations = []
        for rotary in self._rotaries:
            cos, sin = rotary(self._identity, position_ids)  # The first argument gives only the dtype and the device.
            rotations.append((self._identity * cos.view(shape)).addcmul_(self._rotate_half, sin.view(shape)))
        return rotations


class LeanLayer:
    """One decoder layer. Its methods add their output to the hidden states, [rows, width], in place."""

    def __init__(self, layer: Any, index: int, rotary_index: int) -> None:
        attention = layer.self_attn
        self._index = index
        self.rotary_index = rotary_index
        self.scale = attention.scaling
        self.head_size = attention.head_dim
        self.query_heads = attention.config.num_attention_heads
        self.kv_heads = attention.config.num_key_value_heads

        self.qkv_proj = fuse([attention.q_proj, attention.k_proj, attention.v_proj])
        self.o_proj = fuse([attention.o_proj])
        self.gate_up_proj = fuse([layer.mlp.gate_proj, layer.mlp.up_proj])
        self.down_proj = fuse([layer.mlp.down_proj])

        self._attention_norm = _build_norm(layer.input_layernorm)
        self._mlp_norm = _build_norm(layer.post_attention_layernorm)
        self._is_post_norm = getattr(layer, "norm_after", False)  # OLMo normalizes a block's output, not its input.
        self._qk_norm: Normalize | None = None
        if hasattr(attention, "q_norm"):
            self._qk_norm = _build_qk_norm(attention, self.query_heads, self.kv_heads)

    def add_attention(self, states: Tensor, rotation: Tensor, attend: Attend) -> None:
        rows = len(states)
        inputs = states if self._is_post_norm else self._attention_norm(states)
        # Axis 1 has the query heads, then the key heads, then the value heads.
        qkv = self.qkv_proj(inputs).view(rows, -1, self.head_size)

        queries_and_keys = qkv.narrow(1, 0, self.query_heads + self.kv_heads)
        normalized = self._qk_norm(queries_and_keys) if self._qk_norm else queries_and_keys
        queries_and_keys.copy_(normalized.bmm(rotation))

        queries, keys_and_values = qkv.split_with_sizes([self.query_heads, 2 * self.kv_heads], 1)
        # Query heads that share a KV head pose as several queries of one head, so its keys are never copied.
        queries = queries.view(rows, self.kv_heads, -1, self.head_size)
        attended = attend(self._index, queries, keys_and_values.view(rows, 2, -1, self.head_size), self.scale)
        output = self.o_proj(attended.reshape(rows, -1))
        states += self._attention_norm(output) if self._is_post_norm else output

    def add_mlp(self, states: Tensor) -> None:
        inputs = states if self._is_post_norm else self._mlp_norm(states)
        gate, up = self.gate_up_proj(inputs).chunk(2, dim=-1)
        output = self.down_proj(silu(gate).mul_(up))
        states += self._mlp_norm(output) if self._is_post_norm else output


def _build_norm(module: Any) -> Normalize:
    """Return a function that does what this RMSNorm module does."""
    weight = module.weight.data
    epsilon = module.variance_epsilon
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return lambda states: rms_norm(states, weight.shape, weight, epsilon)
    # The CPU has no fused kernel for it. For a width n, this form takes half as many operations as the usual one:
    #   x * weight / sqrt(mean(x²) + epsilon)  =  x * weight * sqrt(n) / hypot(norm(x), sqrt(n * epsilon))
    width = len(weight)
    scaled_weight = weight * width**0.5
    epsilon_term = weight.new_tensor((width * epsilon) ** 0.5)
    return lambda states: (states * scaled_weight).div_(vector_norm(states, dim=-1, keepdim=True).hypot_(epsilon_term))


def _build_qk_norm(attention: Any, query_heads: int, kv_heads: int) -> Normalize:
    """Return a function that applies `q_norm` and `k_norm` to [rows, query heads + KV heads, head size]."""
    q_norm = attention.q_norm
    k_norm = attention.k_norm
    head_size = attention.head_dim
    if len(q_norm.weight) == head_size:  # Each head is normalized alone, so one call serves queries and keys.
        weights = torch.cat([q_norm.weight.expand(query_heads, -1), k_norm.weight.expand(kv_heads, -1)])
        return lambda heads: rms_norm(heads, [head_size], None, q_norm.variance_epsilon).mul_(weights)

    def normalize_across_heads(heads: Tensor) -> Tensor:  # as OLMo does
        queries = q_norm(heads[:, :query_heads].flatten(1))
        keys = k_norm(heads[:, query_heads:].flatten(1))
        return torch.cat([queries, keys], 1).view(heads.shape)

    return normalize_across_heads
