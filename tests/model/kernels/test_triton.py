"""The Triton kernels: their values under Triton's interpreter, and their builds for an H100."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from model.config import ModelConfig
from model.kernels.compiler import compile_graph
from model.kernels.fused_heads import fused_qk_norm_rope, fused_xsa
from model.kernels.fused_mlp import TILINGS, fused_mlp
from model.nn import build_network, ops
from model.nn.network import random_network
from model.nn.ops import Kernels, Linear
from model.recipes import CONFIG_FOLDER, load_config
from tests.model.support import FUSED, ROOT, finish, random_tokens, start

pytestmark = pytest.mark.slow

pytest.importorskip("triton", reason="needs Triton, which has builds only for Linux")

FORMATS = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
H100_SHARED_BYTES = 232_448
ONE_EACH = "qkv_kernel", "xsa_kernel", "xsa_gradient_kernel"  # for each recipe


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_matches(call, plain, fused, inputs, dtype):
    """Each value and each gradient of `fused` in `dtype`, against `plain` in fp64."""
    sides = []
    for kernel, working in ((plain, torch.float64), (fused, dtype)):
        leaves = [each.to(dtype).to(working).requires_grad_() for each in inputs]
        results = call(kernel, *leaves)
        results = [results] if torch.is_tensor(results) else results
        torch.manual_seed(1)
        pulls = [torch.randn(each.shape).to(dtype).to(working) for each in results]
        sides.append([*results, *torch.autograd.grad(results, leaves, pulls)])
    share = 1e-5 if dtype == torch.float32 else 0.02
    for exact, found in zip(*sides, strict=True):
        assert found.dtype == dtype
        floor = share * exact.square().mean().sqrt().item()
        torch.testing.assert_close(found.double(), exact, rtol=share, atol=2 * floor)


@FORMATS
@pytest.mark.parametrize("tiling", TILINGS, ids=lambda tiling: str(tiling.columns))
@pytest.mark.parametrize(
    ("tokens", "width", "units", "leak"),
    [(128, 64, 256, 0.5), (1, 8, 8, 0.3), (131, 72, 328, 0.0), (77, 136, 40, 1.0)],
)
def test_the_mlp(dtype, tiling, tokens, width, units, leak):
    def call(kernel, x, up, down):
        return kernel(x, Linear(up), Linear(down), ModelConfig(mlp_leak=leak))

    inputs = [torch.randn(shape) for shape in [(2, tokens, width), (units, width), (width, units)]]
    assert_matches(call, ops.mlp, partial(fused_mlp, tiling=tiling), inputs, dtype)


@FORMATS
@pytest.mark.parametrize("by_token", [False, True])
@pytest.mark.parametrize(
    ("time", "heads", "kv_heads", "width", "half"),
    [(16, 4, 2, 64, 8), (13, 6, 2, 16, 2), (1, 1, 1, 16, 1), (47, 3, 1, 32, 16)],
)
def test_qk_norm_and_rope(dtype, by_token, time, heads, kv_heads, width, half):
    angles = torch.randn(*[3] * by_token, time, 1, half)
    rope = torch.stack([angles.cos(), angles.sin()]).to(dtype)

    def call(kernel, x, weight, gain):
        return kernel(x, Linear(weight), rope.to(x.dtype), gain)

    weight = torch.randn((heads + 2 * kv_heads) * width, heads * width) / 8
    inputs = [torch.randn(3, time, heads * width), weight, torch.randn(heads)]
    assert_matches(call, ops.qk_norm_rope, fused_qk_norm_rope, inputs, dtype)


@FORMATS
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("time", "heads", "kv_heads", "width"), [(16, 4, 2, 64), (47, 6, 3, 16), (1, 2, 1, 16)]
)
def test_xsa(dtype, gated, time, heads, kv_heads, width):
    def call(kernel, y, qkv, weight, gate=None):
        return kernel(y, qkv[:, :, -kv_heads:], gate, Linear(weight))

    shapes = [(3, time, heads, width), (3, time, 3 * kv_heads, width), (heads * width,) * 2]
    inputs = [torch.randn(shape) for shape in shapes + [(3, time, heads)] * gated]
    assert_matches(call, ops.xsa, fused_xsa, inputs, dtype)


def test_zeros_stay_finite():
    x = torch.zeros(1, 2, 32, requires_grad=True)
    qkv, square = Linear(torch.zeros(64, 32)), Linear(torch.zeros(32, 32))
    q, _, _, own = fused_qk_norm_rope(x, qkv, torch.ones(2, 2, 1, 2), torch.zeros(2))
    out = FUSED.mlp(fused_xsa(q, own, None, square), square, square, ModelConfig())
    assert not out.any() and not torch.autograd.grad(out.sum(), x)[0].any()


def test_a_gain_of_zero_has_its_gradient():
    def call(kernel, x, weight, gain):
        rope = torch.tensor([0.6, 0.8], dtype=x.dtype).view(2, 1, 1, 1).expand(2, 5, 1, 2)
        return kernel(x, Linear(weight), rope, gain)

    inputs = [torch.randn(1, 5, 32), torch.randn(64, 32), torch.tensor([0.0, 2.0])]
    assert_matches(call, ops.qk_norm_rope, fused_qk_norm_rope, inputs, torch.float32)


def test_a_wrapped_site_is_called():
    x, weight, config = torch.randn(1, 3, 16), torch.randn(16, 16), ModelConfig()
    given = x, Linear(weight), lambda hidden: 2 * hidden, config
    assert torch.equal(FUSED.mlp(*given), ops.mlp(*given))


@pytest.mark.parametrize(("name", "compiled"), [("frontier", True), ("bese", False)])
def test_a_recipes_network_has_the_same_loss_and_gradients_with_every_kernel(name, compiled):
    recipe = load_config(CONFIG_FOLDER / f"{name}.toml", {"model.vocab_size": 288}).model
    sizes = {"layers": 2 if compiled else 3, "width": 32, "heads": 2, "kv_heads": 1}
    config = replace(recipe, seq_len=32, parallel_layers=1, **sizes)
    batch = random_tokens(3, 33).where(torch.rand(3, 33) > 0.05, config.bos_id)

    def loss(network, inputs, context):
        return F.cross_entropy(network(inputs, context).flatten(0, 1), batch[:, 1:].flatten())

    sides, inputs = [], batch[:, :-1].contiguous()
    for kernels in (Kernels(torch.float64), FUSED):
        network = random_network(build_network, config, kernels).requires_grad_()
        network.recurrent = not compiled
        function = compile_graph(loss) if compiled and kernels is FUSED else loss
        total = function(network, inputs, network.context_of(inputs))
        gradients = torch.autograd.grad(total, [*network.parameters()])
        sides.append([each.float() for each in (total, *gradients)])
    torch.testing.assert_close(*sides, atol=2e-5, rtol=1e-3)


def test_every_kernel_builds_for_an_h100_without_spills(tmp_path):
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}
    script = Path(__file__).with_name("build_for_h100.py")
    output = finish(start(script, "frontier", "bese", env=env))
    builds = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    counts = Counter(build["name"] for build in builds)
    assert counts == {"mlp_kernel": 8, "rope_gradient_kernel": 4} | dict.fromkeys(ONE_EACH, 2)
    for build in builds:
        assert build["arch"] == 90 and build["reported"] and build["spilled"] == 0, build
        assert build["shared"] <= H100_SHARED_BYTES
        assert build["tensor_cores"] == (
            build["name"] not in ("rope_gradient_kernel", "xsa_kernel")
        )
