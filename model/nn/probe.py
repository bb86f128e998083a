"""A few logits on fixed tokens, by which a model file knows the code that made it."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from model.config import ModelConfig
from model.nn.context import Context
from model.nn.network import Architecture, Network, Sites
from model.nn.ops import Kernels

# Model files rely on these, and on the tokens below.
PROBE_TOKENS, PROBE_PLACES = 64, 8
PROBE_SHAPE = (3, PROBE_PLACES, 2)  # two rows from `probe_logits`, and one from `window_logits`
WINDOW_TOKENS, WINDOW_PAIRS = 8192, 2**29  # at most; the pairs are a query and a key, in all layers


def exact_network(architecture: Architecture, config: ModelConfig) -> Network:
    """In fp64, so that machines agree far more closely than any two networks do."""
    return architecture(config, Kernels(torch.float64)).requires_grad_(False).eval()


def fixed_network(architecture: Architecture, config: ModelConfig) -> Network:
    """With weights that come from a formula, and so from no version of a random generator."""
    network = exact_network(architecture, config)
    for weight in network.weights.values():
        weight.add_(0.3 * torch.arange(weight.numel()).double().square().sin().view_as(weight))
    return network


def probe_logits(network: Network, sites: Sites | None = None) -> Tensor:
    """Of a window with two documents, then of the same taken as one: scoring uses both ways."""
    config, length = network.config, min(PROBE_TOKENS, network.config.seq_len)
    tokens = (7919 * torch.arange(length) ** 2 + 11) % config.vocab_size
    tokens[[0, length // 4]] = config.bos_id
    places = torch.arange(1, PROBE_PLACES + 1) * (length - 1) // PROBE_PLACES
    ids, sites = [config.vocab_size // 3, config.vocab_size - 1], sites or network.sites()
    ways = [network(tokens[None], context, sites) for context in (None, Context())]
    return torch.cat(ways)[:, places][..., ids].float()


def window_logits(architecture: Architecture, config: ModelConfig) -> Tensor:
    """Of one document that fills the window, so that an edit to how far attention reaches shows.

    At full width that would take a minute. The same code makes a narrow network, of fixed weights.
    """
    length = min(config.seq_len, WINDOW_TOKENS, math.isqrt(WINDOW_PAIRS // config.layers))
    # They are the 31 tokens after BOS, so that none opens a document.
    tokens = (torch.arange(length) ** 2 % 8191 % 31 + 1 + config.bos_id) % config.vocab_size

    def logits(config: ModelConfig) -> Tensor:
        network = fixed_network(architecture, config)
        contexts = (None, Context()) if config.documents_apart else (None,)
        ways = [network(tokens[None], each, last=1)[0, 0, :PROBE_PLACES] for each in contexts]
        # These weights may be outside what an edit allows, and a NaN would equal nothing.
        return torch.stack([ways[0], ways[-1]], 1)[None].float().nan_to_num()

    try:
        # A low gain spreads attention widely, so that every key counts.
        heads = {"heads": 2, "kv_heads": 1, "copy_heads": min(1, config.copy_heads)}
        narrow = replace(config, width=16, rope_dims=4, q_gain=0.5, **heads)  # type: ignore[arg-type]
        return logits(replace(narrow, bigram_width=4, value_width=4))
    except Exception:  # an edit may rely on the true sizes
        return logits(config)
