"""All that training, export and scoring ask of a network: declared weights, and `forward`."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from bese.errors import BeseError
from model.config import ModelConfig
from model.nn.kernels import Kernels
from model.nn.parts import Product, Site
from model.nn.segments import Segments, segment_positions
from model.nn.weights import Declarations, Role, as_bank

# Every use of a matrix or a table, by (name, layer). Calibration and adapters wrap them.
Sites = dict[tuple[str, int], Site]


class Network(nn.Module):
    """A subclass declares its weights with model.nn.weights, and has the `forward` of GPT."""

    ids: Tensor

    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        super().__init__()
        self.config, self.kernels, self.dtype = config, kernels, kernels.dtype
        self.stored = torch.promote_types(self.dtype, torch.float32)  # of weights and logits
        self.declared: Declarations = {}
        ids = torch.arange(config.vocab_size, dtype=self.stored, device="cpu")  # for the loss
        self.register_buffer("ids", ids, persistent=False)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if param is not None and hasattr(param, "declared"):
            self.declared[name], param.data = param.declared, param.data.to(self.stored)
        super().register_parameter(name, param)

    def register_all(self, weights: dict[str, nn.Parameter]) -> None:
        for name, weight in weights.items():
            self.register_parameter(name, weight)

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        """Draw the random start values. Until then, those weights are zero."""
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.declared.items():
            if weight.draw is not None:
                weight.draw(getattr(self, name), generator)

    def sites(self, adjust: Callable[[Tensor], Tensor] | None = None) -> Sites:
        """The plain uses of the weights. The matrices first pass through `adjust`."""
        sites: Sites = {}
        products: dict[str, list[Tensor]] = {}
        for name, weight in self.declared.items():
            tensor = getattr(self, name)
            if weight.role is Role.TABLE:
                sites[name, 0] = partial(embedding, weight=tensor)
            elif weight.role is Role.MATRIX and adjust is not None:
                tensor = adjust(tensor)
            if weight.scale:
                tensor = getattr(self, weight.scale)[..., None] * tensor
            if site := weight.product(name):
                products[site] = [*products.get(site, []), as_bank(tensor).to(self.dtype)]
        for site, banks in products.items():
            # unbind, not indexing: its gradient is one stack, not a padded copy for each layer.
            layers = (torch.cat(banks, dim=1) if len(banks) > 1 else banks[0]).unbind()
            for i, each in enumerate(layers):
                sites[site, i] = Product(each, self.kernels.linear)
        return sites

    def segments(self, tokens: Tensor) -> Segments | None:
        """Of windows (batch, time). Compiled code takes them as an input."""
        if not self.config.documents_apart:
            return None
        positions = segment_positions(tokens == self.config.bos_id)
        return self.kernels.segment_attention.segments(positions, joined=False)


Architecture = Callable[[ModelConfig, Kernels], Network]


def random_network(architecture: Architecture, config: ModelConfig, kernels: Kernels) -> Network:
    """For checks. No weight is zero, as many are at the start, so every part has its effect."""
    network, generator = architecture(config, kernels), torch.Generator().manual_seed(0)
    for name, weight in network.requires_grad_(False).named_parameters():
        scalar = network.declared[name].role is Role.SCALARS
        spread = 0.2 if scalar else weight.shape[-1] ** -0.5
        weight.add_(torch.randn(weight.shape, generator=generator), alpha=spread)
    return network


@cache
def declarations(architecture: Architecture, config: ModelConfig) -> Declarations:
    with torch.device("meta"):
        network = architecture(config, Kernels())
    for name, tensor in network.state_dict().items():
        weight, shape = network.declared.get(name), ", ".join(map(str, tensor.shape))
        if weight is None:
            kind = "matrix({})" if tensor.dim() in (2, 3) else "scalars({}, start=VALUE)"
            raise BeseError(
                f"the network's weight {name} is not declared, so nothing says how to train and "
                f"store it. In {type(network).__name__}.__init__, write "
                f"`self.{name.replace('.', '_')} = {kind.format(shape)}`, or use another role of "
                "model.nn.weights. Register a constant as a buffer with persistent=False."
            )
        if weight.role is not Role.SCALARS and tensor.dim() not in (2, 3):
            raise BeseError(
                f"{name} is a {weight.role.value} of shape ({shape}). Give it the shape "
                "(layers, out, in) or (out, in), or declare it as scalars."
            )
        if weight.role is Role.TABLE and name in site_members(network.declared):
            raise BeseError(f'the table {name} and the site "{name}" clash. Rename the table.')
    return network.declared


def site_members(declared: Declarations) -> dict[str, list[str]]:
    """The weights in each product, in the order of their outputs."""
    members: dict[str, list[str]] = {}
    for name, weight in declared.items():
        if site := weight.product(name):
            members.setdefault(site, []).append(name)
    return members
