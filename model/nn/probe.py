"""A few logits on fixed tokens, by which a model file knows the code that made it."""

from functools import partial

import torch
from torch import Tensor

from bese.errors import BeseError
from model.config import ModelConfig
from model.nn.kernels import Kernels
from model.nn.network import Architecture, Network, Sites
from model.nn.parts import Site

# Model files rely on these, and on the tokens below.
PROBE_TOKENS, PROBE_PLACES = 64, 8
PROBE_SHAPE = (2, PROBE_PLACES, 2)


def exact_network(architecture: Architecture, config: ModelConfig) -> Network:
    """In fp64, so that machines agree far more closely than any two networks do."""
    return architecture(config, Kernels(torch.float64)).requires_grad_(False).eval()


def probe_logits(network: Network, recurrent: bool, sites: Sites | None = None) -> Tensor:
    """Of a window with two documents, then of the same taken as one: scoring uses both ways."""
    config, length = network.config, min(PROBE_TOKENS, network.config.seq_len)
    tokens = (7919 * torch.arange(length) ** 2 + 11) % config.vocab_size
    tokens[[0, length // 4]] = config.bos_id
    places = torch.arange(1, PROBE_PLACES + 1) * (length - 1) // PROBE_PLACES
    ids, sites = [config.vocab_size // 3, config.vocab_size - 1], sites or network.sites()
    ways = [
        network(tokens[None], recurrent, sites=sites, one_document=one) for one in (False, True)
    ]
    return torch.cat(ways)[:, places][..., ids].float()


def try_network(architecture: Architecture, config: ModelConfig) -> None:
    """Before training, meet what an edit would otherwise break at export, or spoil silently."""
    network, used = exact_network(architecture, config), set()

    def watch(name: str, use: Site, x: Tensor) -> Tensor:
        used.add(name)
        return use(x)

    sites: Sites = {key: partial(watch, key[0], use) for key, use in network.sites().items()}
    probe_logits(network, True, sites)
    for name in sorted({name for name, _ in sites} - used):
        raise BeseError(
            f'the network never calls sites["{name}", layer](x), so QAT and calibration cannot see '
            f"{name}. Use it in that way, or declare it as a projection or as scalars."
        )
