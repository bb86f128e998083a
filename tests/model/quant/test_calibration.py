from functools import partial

import torch

from model.kernels.fused_mlp import fused_mlp
from model.nn.gpt import GPT
from model.nn.ops import Kernels
from model.quant.calibration import Calibrator, calibration_fits
from model.world import World
from tests.model.support import CPU, MATRIX_NAMES, random_model, random_predictor, random_tokens

TOKENS = random_tokens(4, 17)


def calibrated(network, method="gptq", recurrent=True):
    calibrator = Calibrator(network, World(CPU), method)
    calibrator.add(TOKENS, recurrent)
    return calibrator.total()


def test_the_inputs_of_every_visit_to_a_layer_are_summed():
    network, inputs = random_predictor().network, []
    sums, sites = calibrated(network), network.sites()
    plain = sites["w_down", 1]
    sites["w_down", 1] = lambda x: inputs.append(x.flatten(0, 1)) or plain(x)
    network(TOKENS[:, :-1], sites=sites)
    assert len(inputs) == 2 and sums["tokens"] == 64
    torch.testing.assert_close(sums["w_down.inputs"][1], sum(x.T @ x for x in inputs))
    assert torch.equal(sums["embed.lookups"].nonzero().flatten(), TOKENS[:, :-1].unique())
    assert all(sums[f"{name}.outputs"].gt(0).all() for name in MATRIX_NAMES)


def test_sensitivity_is_of_the_unscaled_products_whatever_the_kernels():
    trained = random_model()
    unusable = partial(fused_mlp, tiling=None)  # a hooked site is never fused
    network = GPT(trained.config, Kernels(mlp=unusable))
    network.load(trained.weights)
    sums = calibrated(network, recurrent=False)
    sites, products = network.sites(), {}

    def unfolded(name, scale, x):
        products[name] = x @ network.weights[name][1].T
        return network.weights[scale][1] * products[name]

    sites["wo", 1] = partial(unfolded, "wo", "attn_scale")
    sites["w_down", 1] = partial(unfolded, "w_down", "mlp_scale")
    network.kernels = Kernels()
    log_probs = network(TOKENS[:, :-1], sites=sites).log_softmax(-1)
    total = log_probs.gather(2, TOKENS[:, 1:, None]).sum()
    for name, gradient in zip(
        products, torch.autograd.grad(total, [*products.values()]), strict=True
    ):
        expected = gradient.square().sum((0, 1))
        torch.testing.assert_close(sums[f"{name}.outputs"][1], expected, rtol=1e-3, atol=0)


def test_whole_output_hessians_are_measured_only_for_the_trellis():
    network = random_predictor().network
    sums = calibrated(network, "trellis")
    for name in MATRIX_NAMES:
        whole = sums[f"{name}.gradients"]
        torch.testing.assert_close(whole.diagonal(0, 1, 2), sums[f"{name}.outputs"])
        assert whole.triu(1).abs().sum() > 0
    assert calibrated(network).keys() == {key for key in sums if not key.endswith(".gradients")}


def test_sums_fit_only_the_network_that_they_are_of():
    network = random_predictor().network
    sums, declared = calibrated(network, "trellis"), network.declared
    assert calibration_fits(sums, declared) and calibration_fits({}, declared)
    assert not calibration_fits(sums, random_model({"model.layers": 2}).declared)
    assert not calibration_fits(sums | {"absent.outputs": sums["wq.outputs"]}, declared)
    assert not calibration_fits(sums | {"tokens": torch.ones(2)}, declared)
