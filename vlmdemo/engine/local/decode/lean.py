"""One decode step for all families, in as few operations as will do. At one token, their number is much of the cost."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from vlmdemo.engine.local.linear.fusing import fuse
from vlmdemo.families.network import Network

_LINEAR = {"Linear", "OneDnnLinear", "Int4Linear", "Int8Linear", "Linear4bit"}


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
        if type(layer).__name__ not in network.usual_layers:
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
        rotaries = network.rotaries()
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

    def rotations(self, position: int) -> Tensor:
        """Each rotary embedding at a text position, as a matrix: one product then does the work of five operations."""
        position_ids = self._network.text_position_ids(position)
        waves = [rotary(self._same, position_ids) for rotary in self._rotaries]
        return torch.stack([self._same * cos.view(-1) + self._turned * sin.view(-1) for cos, sin in waves])

    def __call__(
        self, token: Tensor, slot: Tensor, rotations: Tensor, buffers: Sequence[Tensor], end: int | None
    ) -> Tensor:
        """The logits after `token` [1], whose keys and values go to `slot` [1] of the buffers.

        With no `end`, attention is masked and no shape depends on the slot, as a graph needs.
        """
        mask = None
        if end is None:
            unseen = torch.arange(buffers[0].shape[2], device=slot.device) > slot
            mask = self._same.new_zeros(1, 1, 1, len(unseen)).masked_fill_(unseen, -torch.inf)
        states, by_rotary = self._embeddings.index_select(0, token), rotations.unbind()
        for layer, buffer in zip(self._layers, buffers, strict=True):
            layer.add_attention(states, by_rotary[layer.rotary], buffer, slot, end, mask)
            layer.add_mlp(states)
        return self._network.model.lm_head(self._norm(states)[0])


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

    def add_attention(
        self, states: Tensor, rotation: Tensor, buffer: Tensor, slot: Tensor, end: int | None, mask: Tensor | None
    ) -> None:
        heads, kv_heads, width = self._heads, self._kv_heads, self._width
        qkv = self._qkv(states if self._norm_after else self._attention_norm(states)).view(-1, width)
        qk = qkv[: heads + kv_heads]
        qk.copy_((self._qk_norm(qk) if self._qk_norm else qk).mm(rotation))
        buffer.index_copy_(2, slot, qkv[heads:].view(2, kv_heads, 1, width))
        keys, values = buffer[:, :, :end].chunk(2)
        # Heads that share their keys pose as several queries of one head, so the keys are read once and never copied.
        queries = qkv[:heads].view(1, kv_heads, -1, width)
        mixed = scaled_dot_product_attention(queries, keys, values, attn_mask=mask, scale=self._scaling)
        change = self._out(mixed.reshape(1, -1))
        states += self._attention_norm(change) if self._norm_after else change

    def add_mlp(self, states: Tensor) -> None:
        gate, up = self._gate_up(states if self._norm_after else self._mlp_norm(states)).chunk(2, dim=-1)
        change = self._down(silu(gate).mul_(up))
        states += self._mlp_norm(change) if self._norm_after else change


def _norm(module: Any) -> Callable[[Tensor], Tensor]:
    weight, epsilon = module.weight.data, module.variance_epsilon
    return lambda states: rms_norm(states, weight.shape, weight, epsilon)


def _qk_norm(attention: Any, heads: int, kv_heads: int) -> Callable[[Tensor], Tensor]:
    query, key, width = attention.q_norm, attention.k_norm, attention.head_dim
    if len(query.weight) == width:
        weights = torch.cat([query.weight.expand(heads, -1), key.weight.expand(kv_heads, -1)])
        return lambda qk: rms_norm(qk, [width], None, query.variance_epsilon).mul_(weights)
    # OLMo normalizes across all heads at once.
    return lambda qk: torch.cat([query(qk[:heads].view(-1)), key(qk[heads:].view(-1))]).view(-1, width)
