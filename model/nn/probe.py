"""A few logits on fixed tokens, by which a model file knows the code that made it."""

import math
from dataclasses import replace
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
PROBE_SHAPE = (3, PROBE_PLACES, 2)  # two rows from `probe_logits`, and one from `window_logits`
WINDOW_TOKENS, WINDOW_PAIRS = 8192, 2**29  # at most; the pairs are a query and a key, in all layers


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


def window_logits(architecture: Architecture, config: ModelConfig) -> Tensor:
    """Of one document that fills the window, so that an edit to how far attention reaches shows.

    At full width that would take a minute. The same code makes a narrow network, of fixed weights.
    """
    length = min(config.seq_len, WINDOW_TOKENS, math.isqrt(WINDOW_PAIRS // config.layers))
    # They are the 31 tokens after BOS, so that none opens a document.
    tokens = (torch.arange(length) ** 2 % 8191 % 31 + 1 + config.bos_id) % config.vocab_size

    def logits(config: ModelConfig) -> Tensor:
        network = exact_network(architecture, config)
        for weight in network.parameters():
            weight.add_(0.3 * torch.arange(weight.numel()).double().square().sin().view_as(weight))
        ways = [
            network(tokens[None], False, 1, one_document=one)[0, 0, :PROBE_PLACES]
            for one in (False, True)[not config.documents_apart :]
        ]
        # These weights may be outside what an edit allows, and a NaN would equal nothing.
        return torch.stack([ways[0], ways[-1]], 1)[None].float().nan_to_num()

    try:
        # A low gain spreads attention widely, so that every key counts.
        narrow = replace(config, width=16, heads=2, kv_heads=1, rope_dims=4, q_gain=0.5)
        return logits(replace(narrow, bigram_width=4, value_width=4))
    except Exception:  # an edit may rely on the true sizes
        return logits(config)


def try_network(architecture: Architecture, config: ModelConfig) -> None:
    """Before training, meet what an edit would otherwise break at export, or spoil silently."""
    network, used = exact_network(architecture, config), set()

    def watch(name: str, use: Site, x: Tensor) -> Tensor:
        used.add(name)
        return use(x)

    sites: Sites = {key: partial(watch, key[0], use) for key, use in network.sites().items()}
    width = network(torch.tensor([[config.bos_id]]), True, sites=sites).shape[-1]
    if width != config.vocab_size:
        raise BeseError(
            f"the network gives {width} logits for {config.vocab_size} tokens. If two weights "
            'share the site "head", remove it from one of them.'
        )
    probe_logits(network, True, sites)
    for name, weight in network.declared.items():
        site = weight.product(name) or name
        if (site, 0) in sites and site not in used:
            raise BeseError(
                f'the network never calls sites["{site}", layer](x), so QAT and calibration cannot '
                f"see {name}. Use it in that way, or declare it as a projection or as scalars."
            )
    for name, again in exact_network(architecture, config).named_buffers():
        if not torch.equal(again, network.get_buffer(name)):
            raise BeseError(
                f"the buffer {name} differs each time that the network is made, and a model file "
                "does not store it. Draw it from a generator with a fixed seed."
            )
