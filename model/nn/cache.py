"""Keys and values of the tokens that a window has already seen."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from model.nn.kernels import Attention


class KeyValueCache:
    """The first call fills it with any number of tokens. Each later call adds one."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        # One pair for each pass through a layer, both (batch, kv_heads, capacity, head_width).
        self.stores: list[tuple[Tensor, Tensor]] = []

    def attend(self, slot: int, attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch, count, kv_heads, head_width = k.shape
        if self.length == 0:
            shape = (batch, kv_heads, self.capacity, head_width)
            self.stores.append((k.new_empty(shape), v.new_empty(shape)))
        keys, values = self.stores[slot]
        end = self.length + count
        keys[:, :, self.length : end] = k.transpose(1, 2)
        values[:, :, self.length : end] = v.transpose(1, 2)
        if self.length == 0:
            return attention(q, k, v)
        assert count == 1
        # The query heads that share a key head pose as its time steps, so no key is copied.
        grouped = q.reshape(batch, kv_heads, -1, head_width)
        mixed = scaled_dot_product_attention(grouped, keys[:, :, :end], values[:, :, :end])
        return mixed.reshape(q.shape)


class ChunkCache(KeyValueCache):
    """Serves one pass over any number of new tokens, and lets gradients reach only those.

    It changes no tensor, so the pass can be compiled. Its owner appends `added` to the past.
    """

    def __init__(self, past: Tensor) -> None:
        self.past = past  # (batch, time, passes, 2, kv_heads, head_width)
        self.length = past.shape[1]
        self.added: list[Tensor] = []

    def attend(self, slot: int, attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.added.append(torch.stack([k, v], 2).detach())
        if self.length == 0:
            return attention(q, k, v)
        batch, count, kv_heads, head_width = k.shape
        keys, values = (
            torch.cat([self.past[:, :, slot, i], new], 1).transpose(1, 2)
            for i, new in enumerate((k, v))
        )
        grouped = q.reshape(batch, count, kv_heads, -1, head_width).permute(0, 2, 3, 1, 4)
        places = torch.arange(keys.shape[2], device=q.device)
        mask = (places <= places[self.length :, None]).repeat(grouped.shape[2], 1)
        mixed = scaled_dot_product_attention(grouped.flatten(2, 3), keys, values, mask)
        return mixed.unflatten(2, (-1, count)).permute(0, 3, 1, 2, 4).reshape(q.shape)
