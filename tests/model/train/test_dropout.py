import pytest
import torch

from model.nn.ops import Kernels
from model.train.dropout import draw_masks, with_dropout
from model.train.trainer import Trainer
from model.world import World
from tests.model.support import CPU, random_tokens, tiny_config


@pytest.fixture
def trainer():
    config = tiny_config({"train.dropout": 0.25, "model.value_width": 48})
    return Trainer(config, World(CPU), Kernels(), 0.2, compiled=False)


def test_masks_keep_the_mean_and_follow_the_step(trainer):
    first, again, second = (draw_masks(trainer.model, trainer.config, n) for n in (1, 1, 2))
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert torch.equal(first, again) and not torch.equal(first, second)


def test_it_drops_from_tables_and_branches_each_in_its_own_way(trainer):
    (part,) = trainer.passes(random_tokens(8, 17))
    part = part._replace(masks=draw_masks(trainer.model, trainer.config, 1))
    ones = dict.fromkeys(trainer.model.sites(), lambda x: torch.ones(8, 16, 32))
    outputs = {key: site(None) for key, site in with_dropout(trainer.model, ones, part).items()}
    dropped = {name for (name, _), y in outputs.items() if not y.all()}
    assert dropped == {"embed", "bigram_embed", "value_embed", "wo", "w_down"}
    assert not torch.equal(outputs["wo", 0], outputs["wo", 1])
