"""A replay gives what the plain call gives, or is not made."""

import time
from threading import Event, Thread

import pytest
import torch
from torch.nn import functional as F

from model.eval import replay
from model.eval.replay import Replays

TABLE = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))


def draws(count, dtype=torch.float32):
    return torch.randn(count, 2, 3, 4, generator=torch.Generator().manual_seed(1)).to(dtype)


def compare(function, inputs, window=16):
    """Returns how often Python ran `function`. Results are kept, so none may be overwritten."""
    replays, runs = Replays(window), []

    def counted(x):
        runs.append(x)
        return function(x)

    found = [replays.call(counted, x.clone()) for x in inputs]
    torch.testing.assert_close(found, [function(x.clone()) for x in inputs], equal_nan=True)
    return len(runs)


@pytest.fixture(autouse=True)
def soon(monkeypatch):
    monkeypatch.setattr(replay, "PLAIN_CALLS", 1)


def many_operators(x):
    table, above = TABLE.to(x.dtype), x >= 0.5
    heads, visible = x[None], torch.ones(3, 3, dtype=torch.bool).tril(-1)  # a row sees nothing
    return [
        *(-x, x + 1, x - x[0], x.add(x, alpha=2), x * above, x / x[:1], x.tanh(), 1 - x),
        *(x**1, x**2, x**3, x**4, 2**x, x.div(0.3, rounding_mode="floor"), above.long() / 2),
        *(F.rms_norm(x, [4]), x.mT.contiguous(), x.sigmoid(), x.clamp(min=0.1), x.clamp(-1.0, 1.0)),
        *(F.leaky_relu(x, slope) for slope in (0.0, 0.5, 2.0)),
        *(x.sum(), x.sum((0, 2)), x.mean(1, keepdim=True), x.sum().mean(0), x.where(above, x[0])),
        *(torch.cat([x, x]), torch.cat([x[:, :0], x], 1), torch.stack([x, -x], -1), x.max(1)[0]),
        *(x @ x.mT, x[:1] @ x[1:].mT, torch.baddbmm(x[:1, :, :1], x[:1], x[1:].mT)),
        *(F.linear(x, table, table[:, 0]), F.embedding(above.long(), table), x.bfloat16() * 2),
        F.scaled_dot_product_attention(heads, heads, heads, visible),
        *(table[above.long()], above.long() * 3 + 1, above + above, above.sum(1), x[:, -2::2]),
        F.conv1d(x, table[:, :3, None]),  # its gradient is the one tensor of a tuple
        x.new_zeros(4).add_(1).add_(x[0, 0]),  # a constant that is changed must be made anew
    ]


@pytest.mark.parametrize(("dtype", "window"), [(torch.float32, 16), (torch.float64, 1024)])
def test_operators_and_their_gradients_are_replayed(dtype, window):
    def function(x):
        results = many_operators(x.requires_grad_())
        total = sum(each.sin().sum() for each in results)
        return [each.detach() for each in results], torch.autograd.grad(total, x)

    assert compare(function, draws(5, dtype), window) == 2


def test_each_shape_has_a_replay_and_only_so_many_are_kept(monkeypatch):
    inputs = [x[:, :time] for x in draws(4) for time in (1, 2, 3)]
    with torch.inference_mode():
        assert compare(lambda x: x.mT.flatten(1).softmax(1), inputs) == 3 * 2
    monkeypatch.setattr(replay, "MOST_RECORDINGS", 2)
    assert compare(torch.neg, inputs) == 2 * 2 + 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x[0, 0].tolist()[0],
        lambda x: torch.from_numpy(x.numpy() + 1),
        lambda x: x[x > 0],
        lambda x: torch.tensor([1.0]).add_(x.sum()),
        lambda x: (x + 1).transpose_(0, 1) * 2,
        lambda x: x.repeat(1000, 1, 1).sum(),
    ],
)
def test_what_a_replay_would_get_wrong_or_could_not_speed_up_runs_plainly(function, monkeypatch):
    monkeypatch.setattr(replay, "MOST_BYTES", 10_000)
    assert compare(function, draws(5)) == 5


def test_constants_and_unused_results_cost_no_step():
    def function(x):
        x.exp()
        return x.mT.unsqueeze(0) * torch.arange(3.0).sqrt()

    replays = Replays(16)
    for x in draws(2):
        replays.call(function, x)
    assert [len(each.steps) for each in replays.recorded.values()] == [1]


def test_threads_that_record_leave_torchs_attention_flags_as_they_were(monkeypatch):
    monkeypatch.setattr("model.eval.replay.PLAIN_CALLS", 0)
    inside = Event()

    def slow(seconds, x):
        inside.set()
        time.sleep(seconds)
        return x + 1

    first = Thread(target=Replays(1).call, args=(slow, 0.05, torch.ones(2)))
    first.start()
    inside.wait()
    Replays(1).call(slow, 0.2, torch.ones(2))  # it begins later, and ends later
    first.join()
    assert torch.backends.cuda.flash_sdp_enabled()
