import pytest
import torch

from model.train.loader import ShardLoader
from model.world import World
from tests.model.support import (
    CPU,
    ring_of,
    tiny_config,
)


@pytest.mark.parametrize("sizes", [(5,), (100, 3, 50), (16, 16)])
def test_rows_run_across_shards_and_epochs(sizes):
    loader = ShardLoader(ring_of(*sizes), tiny_config({"train.shuffle": False}), World(CPU))
    for step, batch in zip(range(2, 6), loader.batches(2), strict=False):
        starts = (8 * step + torch.arange(8)[:, None]) * 16
        assert torch.equal(batch, (starts + torch.arange(17)) % sum(sizes))


def test_a_shuffled_epoch_has_each_token_once():
    loader = ShardLoader(ring_of(200, 184), tiny_config(), World(CPU))
    epochs = [torch.cat([loader.batch(3 * e + s)[:, 1:] for s in range(3)]) for e in range(2)]
    assert all(sorted(epoch.flatten().tolist()) == list(range(384)) for epoch in epochs)
    assert not torch.equal(*epochs)


@pytest.mark.parametrize("ranks", [2, 3, 11])
def test_the_ranks_share_one_global_batch(ranks):
    def batch(rank, size):
        return ShardLoader(ring_of(999), tiny_config(), World(CPU, rank, size)).batch(4)

    assert torch.equal(torch.cat([batch(rank, ranks) for rank in range(ranks)]), batch(0, 1))
