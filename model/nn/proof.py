"""What a score rests on, shown on the run's own network before it trains.

An edit that breaks one of these properties still trains, and gives a score that means nothing.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from bese.errors import BeseError
from model.config import ModelConfig
from model.nn.cache import ChunkCache, KeyValueCache
from model.nn.kernels import Kernels
from model.nn.network import Architecture, random_network

TOLERANCE = 1e-7  # of a logit, in fp64
PROOF_WORK = 3e9  # weights times tokens; a larger network gets part of a window, of at least 64


def require_same(found: Callable[[], Tensor], expected: Tensor, fault: str) -> None:
    try:
        error = (found() - expected).abs().max().item() if expected.numel() else 0.0
    except (RuntimeError, IndexError) as cause:  # such as shapes that fit only a whole window
        raise BeseError(f"the network {fault} It fails with: {cause}") from cause
    if not error <= TOLERANCE:
        raise BeseError(f"the network {fault} Its logits differ by {error:.2g}.")


@torch.no_grad()
def prove_network(architecture: Architecture, config: ModelConfig) -> None:
    network = random_network(architecture, config, Kernels(torch.float64)).eval()
    weights, sites = sum(each.numel() for each in network.parameters()), network.sites()
    length = min(config.seq_len, max(64, int(PROOF_WORK / weights)))
    ids = torch.arange(config.vocab_size)
    ids, places = ids[ids != config.bos_id], torch.arange(length)
    text, other = (ids[(7 * places**2 + places + shift) % len(ids)][None] for shift in (0, 1))
    text[0, 0] = other[0, 0] = config.bos_id

    def logits(tokens: Tensor, recurrent: bool = True, **how: object) -> Tensor:
        return network(tokens, recurrent, sites=sites, **how)

    # Training sees whole windows, before and after recurrence, and scoring single documents.
    for cut, recurrent, one in (
        (1, True, False),
        (length // 2 | 1, False, False),
        (-1, True, True),
    ):
        whole = logits(text, recurrent, one_document=one)
        changed = torch.cat([text[:, :cut], other[:, cut:]], 1)
        require_same(
            lambda: logits(changed, recurrent, one_document=one)[:, :cut],  # noqa: B023
            whole[:, :cut],
            "is not causal: a position sees a later token. Look at masks, shifts and padding.",
        )

    apart = "leaks across documents: one that is kept apart affects another."
    require_same(
        lambda: logits(torch.cat([other, text, other]), one_document=True)[1:2],
        whole,
        f"{apart} Mix nothing across the rows of a batch.",
    )
    if config.documents_apart:
        cut = length // 3
        require_same(
            lambda: logits(torch.cat([other[:, :cut], text[:, : length - cut]], 1))[:, cut:],
            whole[:, : length - cut],
            f"{apart} What looks back must stop where `segments` open, as `one_before` does.",
        )

    def token_by_token() -> Tensor:
        cache, ends = KeyValueCache(length), range(max(1, length - 4), length + 1)
        return torch.cat([logits(text[:, :n], cache=cache, one_document=True) for n in ends], 1)

    def in_two_chunks() -> Tensor:
        first = ChunkCache(text[:, :0])
        opening = logits(text[:, : length // 2], cache=first, one_document=True)
        rest = logits(text, cache=ChunkCache(torch.stack(first.added, 2)), one_document=True)
        return torch.cat([opening, rest], 1)

    for cached in (token_by_token, in_two_chunks)[:length]:
        require_same(
            cached,
            whole,
            "gives other logits with its cache than in a whole pass, so it could not sample or "
            "decompress. A part that looks back must keep what it needs in model/nn/cache.py.",
        )
