"""The ONNX graph gives the network's logits, whatever the sizes and the network."""

import numpy as np
import pytest
import torch
from onnxruntime import InferenceSession

from bese import BeseError
from model.inference.onnx import checked_onnx, export_onnx
from model.nn import build_network
from model.nn.context import Context
from model.nn.gpt import GPT
from model.nn.network import random_network
from model.nn.ops import Kernels
from tests.model.eval.helpers import Convolving
from tests.model.support import COPYING, random_tokens, tiny_config

DENSE = {"model.skips": "dense", "model.activation": "swiglu", "model.rope_dims": 8}
DENSE |= {"model.smear_gate": True, "model.two_lanes": True, "model.head_gate": True}


def network_of(architecture, settings=(), dtype=torch.float32):
    network = random_network(architecture, tiny_config(settings).model, Kernels(dtype))
    network.recurrent = True
    return network


@pytest.mark.parametrize(
    ("architecture", "settings"), [(Convolving, COPYING), (build_network, DENSE)]
)
def test_any_chunks_from_an_empty_past_give_the_whole_pass(architecture, settings):
    network, tokens = network_of(architecture, settings, torch.float64), random_tokens(5, 16)
    session = InferenceSession(export_onnx(network))
    _, *states = inputs = session.get_inputs()
    kinds = {"tensor(int64)": np.int64, "tensor(float)": np.float32}
    past, found = [np.zeros((5, x.shape[1], 0, x.shape[3]), kinds[x.type]) for x in states], []
    for part in tokens.split([1, 1, 9, 1, 4], 1):
        given = zip(inputs, [part.numpy(), *past], strict=True)
        logits, *past = session.run(None, {each.name: value for each, value in given})
        found.append(logits)
    assert {state.shape[2] for state in past} == {16}
    np.testing.assert_allclose(np.concatenate(found, 1), network(tokens, Context()), atol=1e-4)


class Branching(GPT):
    def head(self, x, sites):
        return super().head(x, sites) * (1 if x.shape[1] == 3 else 2)


class Exotic(GPT):
    def head(self, x, sites):
        return super().head(x, sites).lgamma()


@pytest.mark.parametrize(("edit", "sign"), [(Branching, "a logit differs"), (Exotic, "lgamma")])
def test_an_edit_that_does_not_export_is_refused(edit, sign):
    with pytest.raises(BeseError, match=f"{sign}.*--to transformers"):
        checked_onnx(network_of(edit, {"model.layers": 1}))
