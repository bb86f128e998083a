"""Dropout (Srivastava et al., 2014), on the tables' vectors and on what each branch adds.

A step draws one table of masks from its seed and number. A token takes its rows by its id and the
id before it. So few random numbers are drawn, and neither a stop nor the split among ranks and
micro-batches changes them.
"""

from functools import partial

import torch
from torch import Tensor

from model.config import TrainConfig
from model.nn.network import Network, Sites
from model.nn.ops import Site
from model.nn.weights import Role
from model.train.loader import MicroBatch

MASKS = 1021  # a prime


def draw_masks(network: Network, config: TrainConfig, step: int) -> Tensor:
    """(MASKS, the widest vector): 0, or what keeps the mean as it is."""
    width = max(each.shape[-1] for each in network.declared.values() if each.role is Role.TABLE)
    generator = torch.Generator(network.ids.device).manual_seed(1_000_003 * config.seed + step)
    shape = MASKS, max(width, network.config.width)
    draws = torch.rand(shape, generator=generator, device=generator.device)
    return ((draws >= config.dropout) / (1 - config.dropout)).to(network.dtype)


def with_dropout(network: Network, sites: Sites, part: MicroBatch) -> Sites:
    if (masks := part.masks) is None:
        return sites
    rows = part.inputs + 389 * part.context.before(part.inputs)[0]

    def dropped(site: Site, number: int, x: Tensor) -> Tensor:
        y = site(x)
        return y * masks[:, : y.shape[-1]][(rows + 97 * number) % MASKS]

    names = {n for n, each in network.declared.items() if each.role is Role.TABLE or each.bypass}
    chosen = enumerate(key for key in sites if key[0] in names)
    return sites | {key: partial(dropped, sites[key], number) for number, key in chosen}
