"""Choosing the kernels for training."""

import pickle
import re
import sys
import time
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from bese.errors import BeseError
from model.kernels import autotune
from model.kernels.attention import FLASH_SEGMENTS
from model.kernels.autotune import gpu_candidates, select_kernels
from model.nn import ops
from model.nn.ops import Kernels
from model.world import World
from tests.commands import bese_lm
from tests.model.kernels import flash_stand_in
from tests.model.support import BY_DOCUMENT, CPU, metrics_of, model_of, sets, tiny_config

TICK = 2**-10  # seconds; it adds up exactly, so that ties are ties
APART = {"model.documents_apart": True, "eval.by_document": True, "train.row_tokens": 64}


@pytest.fixture
def now(monkeypatch):
    """A clock that moves by one tick at each look, and by what a kernel adds."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now.insert(0, now.pop() + TICK) or now[0])
    return now


@pytest.fixture(autouse=True)
def on_an_h100(monkeypatch):
    monkeypatch.setattr(autotune, "capability", lambda device: (9, 0))


def tuned(config, dtype=torch.bfloat16, compiled=False, world=None):
    """Autotunes as a GPU would, for a pass of the whole batch."""
    shape = config.train.batch_tokens // config.model.seq_len, config.model.seq_len
    return autotune.autotune(config, world or World(CPU), dtype, compiled, shape)


def plant(monkeypatch, **candidates):
    """Also makes a run on a CPU autotune."""
    monkeypatch.setattr(autotune, "gpu_candidates", lambda *_: candidates)
    monkeypatch.setattr(
        autotune, "select_for_cpu", lambda config, plain: tuned(config, plain.dtype)
    )


def spoiled(change):
    return lambda *arguments: change(ops.mlp(*arguments))


def last_token_lost(y):
    return y * (torch.arange(y.shape[:2].numel()).view(*y.shape[:2], 1) < y.shape[:2].numel() - 1)


def broken(*_):
    try:
        raise OSError("ptxas is not there\nmore lines")
    except OSError as error:
        raise RuntimeError("at 3:4") from error


@pytest.mark.slow
def test_a_wrong_a_slow_and_a_broken_kernel_lose_and_the_log_says_why(
    tiny, tmp_path, monkeypatch, now
):
    slow = spoiled(lambda y: now.append(now.pop() + 4 * TICK) or y)
    plant(monkeypatch, mlp={"off": spoiled(lambda y: 1.01 * y), "slow": slow, "broken": broken})
    bese_lm("train", *tiny, "--out", tmp_path).ok()
    assert re.search(
        r"^kernel mlp: reference \| reference 0.977 ms \| off wrong \(off by 0.01, "
        r"the reference by \S+\) \| slow 4.883 ms "
        r"\| broken skipped \(at 3:4: ptxas is not there\)$",
        (tmp_path / "train.log").read_text(),
        re.MULTILINE,
    )
    plant(monkeypatch)
    bese_lm("train", *tiny, "--out", tmp_path / "plain").ok()
    assert model_of(tmp_path) == model_of(tmp_path / "plain")


@pytest.mark.parametrize(
    "change",
    [
        lambda y: 1.05 * y,
        last_token_lost,
        lambda y: y.detach() + 1.1 * (y - y.detach()),  # only the gradients are wrong
        lambda y: y.index_put((torch.tensor(0),) * 3, y.new_tensor(torch.nan)),
        lambda y: y[:, :1],
    ],
    ids=["scale", "one token", "gradient", "not a number", "shape"],
)
def test_a_fault_is_found_through_the_noise_of_bf16(monkeypatch, now, change):
    plant(monkeypatch, mlp={"sound": spoiled(torch.clone), "faulty": spoiled(change)})
    config = tiny_config({"model.seq_len": 512, "train.batch_tokens": 4096})
    (line,) = tuned(config).report
    assert re.match(r"kernel mlp: sound .* faulty (wrong|skipped)", line)


def test_a_kernel_that_only_finds_the_answer_left_in_memory_loses(monkeypatch, now):
    left = [torch.zeros(())]

    def honest(*arguments):
        y = ops.mlp(*arguments)
        left[0] = y.detach()
        return y

    plant(monkeypatch, mlp={"honest": honest, "idle": spoiled(lambda y: y - y.detach() + left[0])})
    (line,) = tuned(tiny_config(), torch.float32).report
    assert re.match(r"kernel mlp: honest .* idle wrong", line)


def test_a_kernel_that_faults_the_device_is_named(monkeypatch, capsys):
    def dead():
        raise RuntimeError("CUDA error: an illegal memory access")

    world = World(CPU)
    world.synchronize = dead
    plant(monkeypatch, mlp={"Wild": broken})
    with pytest.raises(BeseError, match=r"Wild for mlp has faulted.*illegal.*BESE_NO_TRITON=1"):
        tuned(tiny_config(), torch.float32, world=world)
    assert "trying Wild for mlp" in capsys.readouterr().err


@pytest.mark.slow
def test_every_real_candidate_is_found_sound_and_wins_when_it_is_faster(monkeypatch, now):
    pytest.importorskip("triton")
    monkeypatch.setitem(sys.modules, "flash_attn_interface", flash_stand_in)
    config = tiny_config(APART | {"model.head_gate": True})
    selection = tuned(config)
    report = dict(line.removeprefix("kernel ").split(": ", 1) for line in selection.report)
    assert "flex attention skipped" in report["segment_attention"]  # it has no CPU backward
    assert " ".join(report.values()).count(" ms") == 11
    untuned = {"dtype", "linear", "soft_cap", "exp", "tile_attention"}
    assert set(report) == set(vars(Kernels())) - untuned
    assert selection.attention == "FlashAttention 3, variable length"
    assert all(getattr(selection.kernels, part) != getattr(Kernels(), part) for part in report)
    scoring = selection.for_scoring
    assert (scoring.segment_attention, scoring.mlp) == (FLASH_SEGMENTS, ops.mlp)


@pytest.mark.slow
def test_a_kernel_that_no_longer_matches_an_edited_network_loses(monkeypatch, now):
    pytest.importorskip("triton")
    monkeypatch.setattr(F, "leaky_relu", lambda z, leak: F.silu(z))
    selection = tuned(tiny_config())
    assert selection.kernels.mlp is ops.mlp and selection.report[-1].count("wrong") == 2


@pytest.mark.slow
def test_missing_packages_are_named_also_through_the_compiler(monkeypatch):
    torch.compiler.reset()
    real = torch.compile
    monkeypatch.setattr(
        autotune, "compile_graph", lambda f: real(f, backend="eager", fullgraph=True)
    )
    for name in ("flash_attn_interface", "triton.tools.tensor_descriptor"):
        monkeypatch.setitem(sys.modules, name, None)
    selection = tuned(tiny_config(), compiled=True)
    assert selection.kernels == Kernels(torch.bfloat16) and selection.attention == "SDPA"
    assert re.search(r"FlashAttention 3 skipped \(.*flash_attn_interface", selection.report[0])
    assert all(re.search(r"Triton.* skipped \(.*triton", line) for line in selection.report[1:])


@pytest.mark.slow
def test_the_log_names_the_kernel_that_the_steps_run(tiny, tmp_path, monkeypatch, now):
    flags = [*tiny, *sets(*(f"{key}={value}" for key, value in APART.items()))]
    plant(monkeypatch)
    output = bese_lm("train", *flags, "--out", tmp_path / "mask").ok().out
    assert "attention:SDPA with a mask\n" in output
    monkeypatch.setitem(sys.modules, "flash_attn_interface", flash_stand_in)
    plant(monkeypatch, segment_attention={"the stand-in": FLASH_SEGMENTS})
    flash_stand_in.calls.clear()
    assert (
        "attention:the stand-in\n" in bese_lm("train", *flags, "--out", tmp_path / "flash").ok().out
    )
    assert len(flash_stand_in.calls) > 12 * 3
    losses = [metrics_of(tmp_path / name, "train_loss") for name in ("mask", "flash")]
    assert losses[0] == pytest.approx(losses[1], abs=0.01)


def test_all_ranks_take_the_kernel_that_is_best_on_the_worst_rank(monkeypatch, now):
    def delayed(ticks, error=0.0):
        return spoiled(lambda y: now.append(now.pop() + ticks * TICK) or y * (1 + error))

    def gather(rank, results):
        if not isinstance(results, dict):  # the architectures
            return [results]
        sent[rank] = pickle.loads(pickle.dumps(results))
        return [*sent.values()]

    steady, sent, selections = delayed(2), {}, []
    monkeypatch.setattr(autotune, "Kernels", partial(Kernels, mlp=delayed(15)))
    for rank in (1, 0, 1):  # the first turn only lets rank 1 send its results
        slow, wrong = delayed(30 * rank), delayed(0, error=0.01 * rank)
        plant(monkeypatch, mlp={"slow on 1": slow, "wrong on 1": wrong, "steady": steady})
        world = World(CPU, rank)
        world.gather = partial(gather, rank)
        selections.append(tuned(tiny_config(), torch.float32, world=world))
    for selection in selections[1:]:
        assert selection.kernels.mlp is steady
        assert re.search(r"mlp: steady .* slow on 1 30.* ms \| wrong on 1 wrong", *selection.report)


def test_only_what_a_run_uses_has_candidates_and_ours_can_be_left_out(monkeypatch):
    other = {"model.activation": "gelu", "model.own_value_layers": 0, "model.documents_apart": True}
    assert [*gpu_candidates(tiny_config(other), {(9, 0)})] == ["segment_attention", "qk_norm_rope"]
    monkeypatch.setenv("BESE_NO_TRITON", "1")
    assert [*gpu_candidates(tiny_config(BY_DOCUMENT), {(9, 0)})] == [
        "segment_attention",
        "attention",
    ]


@pytest.mark.parametrize(
    ("gpus", "offered"),
    [([(12, 0)], 1), ([(10, 0)], 1), ([(8, 6)], 1), ([(9, 0), (8, 9)], 1), ([(7, 5)], 0)],
)
def test_only_hopper_is_offered_flash_attention_3_and_our_kernels(gpus, offered):
    found = gpu_candidates(tiny_config(BY_DOCUMENT), set(gpus))
    assert [name for each in found.values() for name in each] == ["flex attention"] * offered


@pytest.mark.parametrize("apart", [False, True])
def test_a_cpu_follows_an_edit_to_the_reference_attention(monkeypatch, apart):
    config = tiny_config({"model.documents_apart": apart})
    select = partial(select_kernels, config, World(CPU), torch.float32, False, (8, 16))
    assert select().attention == "tiled"
    edited = partial(F.scaled_dot_product_attention, scale=0.1)
    monkeypatch.setattr(F, "scaled_dot_product_attention", edited)
    selection = select()
    assert selection.kernels.attention is ops.sdpa_attention
    assert "tiled wrong" in selection.report[0]
