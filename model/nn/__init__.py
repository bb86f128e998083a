"""The network, in plain torch. Start with gpt.py."""

from model.config import ModelConfig
from model.nn.dense import DenseGPT
from model.nn.gpt import GPT
from model.nn.network import declarations
from model.nn.ops import Kernels
from model.nn.weights import Role


def build_network(config: ModelConfig, kernels: Kernels) -> GPT:
    return (DenseGPT if config.skips == "dense" else GPT)(config, kernels)


def token_flops(config: ModelConfig, recurrent: bool) -> int:
    """Of the matrix products in a forward and backward pass: 6 for each multiply-add.

    Attention counts as causal over the whole window or span, also with document masking.
    """
    passes = config.layers + recurrent * len(config.repeated_layers())
    keys = min(config.seq_len, 2 * config.attention_span or config.seq_len)  # twice the mean
    total = (passes * keys + bool(config.copy_heads) * config.seq_len) * config.width
    for name, weight in declarations(build_network, config).items():
        if weight.product(name) or weight.role is Role.PROJECTION:
            by_layer = len(weight.shape) == 3
            total += weight.shape.numel() * (passes if by_layer else config.layers) // config.layers
    return 6 * total
