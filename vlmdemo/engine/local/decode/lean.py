"""One decode step for all families, in as few operations as will do. At one token, their number is much of the cost."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from vlmdemo.engine.local.linear.fusing import fuse
from vlmdemo.engine.local.reuse.kv import KVCache
from vlmdemo.families.network import Network

_LINEAR = {"Linear", "OneDnnLinear", "HalfLinear", "HalfPart", "Int4Linear", "Int8Linear", "Linear4bit"}

# From a layer's number, its queries [rows, key heads, heads to each, width], its new keys and values
# [rows, 2, key heads, width] and its scale. It stores those, and returns the values mixed, in the queries' shape.
Attend = Callable[[int, Tensor, Tensor, float], Tensor]


class Row(NamedTuple):
    """A sequence's part of a step. The step writes to the cache's next slot, and leaves its length as it is."""

    kv: KVCache
    token: int
    position: int  # a text token has the same on every axis


def why_not_lean(network: Network) -> str | None:
    """What, if anything, makes this model's layers other than those that `LeanStep` stands in for."""
    language_model = network.language_model
    if getattr(language_model.config, "hidden_act", None) != "silu":
        return "its activation is not SiLU"
    if any(hasattr(module, "_hf_hook") for module in language_model.modules()):
        return "it is spread over several devices"
    # peft names its wrappers after the layers they wrap.
    if any(hasattr(each, "base_layer") or hasattr(each, "original_module") for each in language_model.modules()):
        return "it has an adapter"
    for layer in language_model.layers:
        if type(layer).__name__ not in network.lean_layer_classes:
            return f"it has a {type(layer).__name__}"
        if getattr(layer.self_attn, "sliding_window", None):
            return "it has sliding-window attention"
        for name, module in layer.named_modules():
            if name.endswith("_proj") and type(module).__name__ not in _LINEAR:
                return f"its {name} is a {type(module).__name__}"
    return None


class LeanStep:
    def __init__(self, network: Network) -> None:
        self._network, language_model = network, network.language_model
        rotaries = network.list_rotary_embeddings()
        self._rotaries = list(dict.fromkeys(rotaries))
        self._layers = [
            _Layer(layer, self._rotaries.index(rotary))
            for layer, rotary in zip(language_model.layers, rotaries, strict=True)
        ]
        self._embeddings, self._norm = language_model.embed_tokens.weight, _norm(language_model.norm)
        width = language_model.layers[0].self_attn.head_dim
        self._same = torch.eye(width, dtype=self._embeddings.dtype, device=self._embeddings.device)
        self._turned = self._same.roll(width // 2, dims=1)  # x @ this is transformers' rotate_half(x)
        self._turned[width // 2 :] *= -1

    def __call__(self, rows: Sequence[Row]) -> Tensor:
        """The logits, [rows, vocabulary]. Each row attends to its own cache, and only as far as that is in use."""
        caches = [(row.kv.buffers, row.kv.length) for row in rows]

        def attend(layer: int, queries: Tensor, new: Tensor, scale: float) -> Tensor:
            mixed = []
            for at, (buffers, length) in enumerate(caches):
                buffers[layer].select(2, length).copy_(new[at])
                keys, values = buffers[layer].narrow(2, 0, length + 1).chunk(2)
                own = queries.narrow(0, at, 1) if caches[1:] else queries
                mixed.append(scaled_dot_product_attention(own, keys, values, scale=scale))
            return torch.cat(mixed) if mixed[1:] else mixed[0]

        tokens, positions, _ = self.uploaded(rows)
        return self.forward(tokens, positions, attend)

    def uploaded(self, rows: Sequence[Row]) -> Tensor:
        """The tokens, their positions and their slots, with no wait for a GPU."""
        inputs = torch.tensor([(row.token, row.position, row.kv.length) for row in rows])
        return inputs.to(self._same.device, non_blocking=self._same.is_cuda).T

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        states, rotations = self._embeddings.index_select(0, tokens), self._rotations(positions)
        for number, layer in enumerate(self._layers):
            layer.add_attention(states, rotations[layer.rotary], attend, number)
            layer.add_mlp(states)
        return self._network.model.lm_head(self._norm(states))

    def _rotations(self, positions: Tensor) -> list[Tensor]:
        """Each rotary embedding as a matrix for each row: one product then does the work of five operations."""
        network, shape = self._network, (len(positions), 1, -1)
        position_ids = network.to_position_ids(positions.expand(network.position_axes, -1))
        waves = [rotary(self._same, position_ids) for rotary in self._rotaries]
        return [(self._same * cos.view(shape)).addcmul_(self._turned, sin.view(shape)) for cos, sin in waves]


class _Layer:
    def __init__(self, layer: Any, rotary: int) -> None:
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self.rotary, self._scaling, self._width = rotary, attention.scaling, attention.head_dim
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._qkv, self._out = fuse([attention.q_proj, attention.k_proj, attention.v_proj]), fuse([attention.o_proj])
        self._gate_up, self._down = fuse([mlp.gate_proj, mlp.up_proj]), fuse([mlp.down_proj])
        self._attention_norm, self._mlp_norm = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self._norm_after = getattr(layer, "norm_after", False)
        self._qk_norm = _qk_norm(attention, self._heads, self._kv_heads) if hasattr(attention, "q_norm") else None

    def add_attention(self, states: Tensor, rotation: Tensor, attend: Attend, number: int) -> None:
        rows, heads, kv_heads, width = len(states), self._heads, self._kv_heads, self._width
        qkv = self._qkv(states if self._norm_after else self._attention_norm(states)).view(rows, -1, width)
        qk = qkv.narrow(1, 0, heads + kv_heads)
        qk.copy_((self._qk_norm(qk) if self._qk_norm else qk).bmm(rotation))
        queries, new = qkv.split_with_sizes([heads, 2 * kv_heads], 1)
        # Heads that share their keys pose as several queries of one head, so the keys are read once and never copied.
        mixed = attend(number, queries.view(rows, kv_heads, -1, width), new.view(rows, 2, -1, width), self._scaling)
        change = self._out(mixed.reshape(rows, -1))
        states += self._attention_norm(change) if self._norm_after else change

    def add_mlp(self, states: Tensor) -> None:
        gate, up = self._gate_up(states if self._norm_after else self._mlp_norm(states)).chunk(2, dim=-1)
        change = self._down(silu(gate).mul_(up))
        states += self._mlp_norm(change) if self._norm_after else change


def _norm(module: Any) -> Callable[[Tensor], Tensor]:
    weight, epsilon = module.weight.data, module.variance_epsilon
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return lambda states: rms_norm(states, weight.shape, weight, epsilon)
    # The same in half as many operations, since the CPU has no kernel for it.
    scaled, floor = weight * len(weight) ** 0.5, weight.new_tensor((len(weight) * epsilon) ** 0.5)
    return lambda states: (states * scaled).div_(vector_norm(states, dim=-1, keepdim=True).hypot_(floor))


def _qk_norm(attention: Any, heads: int, kv_heads: int) -> Callable[[Tensor], Tensor]:
    query, key, width = attention.q_norm, attention.k_norm, attention.head_dim
    if len(query.weight) == width:
        weights = torch.cat([query.weight.expand(heads, -1), key.weight.expand(kv_heads, -1)])
        return lambda qk: rms_norm(qk, [width], None, query.variance_epsilon).mul_(weights)
    # OLMo normalizes across all heads at once.
    return lambda qk: torch.cat([query(qk[:, :heads].flatten(1)), key(qk[:, heads:].flatten(1))], 1).view(qk.shape)
