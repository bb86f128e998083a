"""A trained model on a device: the next-token distribution that every score comes from."""

import torch
from torch import Tensor

from model.evaluate.memory import memory_boost
from model.export.modelfile import TrainedModel
from model.nn.cache import KeyValueCache
from model.nn.kernels import Kernels, choose_kernels
from model.nn.network import Sites
from model.nn.segments import Segments


class Predictor:
    def __init__(
        self, model: TrainedModel, device: torch.device, kernels: Kernels | None = None
    ) -> None:
        self.model, self.device = model, device
        kernels = kernels or choose_kernels(device, model.config.head_width)
        self.network = model.architecture(model.config, kernels)
        self.network.load_state_dict(model.weights)
        self.network.to(device).requires_grad_(False).eval()
        self.sites = self.network.sites()
        self.ngrams = model.ngrams.to(device)

    def fresh(self) -> "Predictor":
        """Another, with weights of its own that may be changed."""
        return Predictor(self.model, self.device, self.network.kernels)

    def logits(
        self,
        tokens: Tensor,
        last: int | None,
        cache: KeyValueCache | None = None,
        sites: Sites | None = None,
        one_document: bool = False,
        segments: Segments | None = None,
    ) -> Tensor:
        """(batch, last, vocab), before the tilts."""
        sites, recurrent = sites or self.sites, self.model.recurrent
        return self.network(tokens, recurrent, last, sites, cache, one_document, segments)

    def log_probs(self, logits: Tensor, history: Tensor) -> Tensor:
        """With the tilts of a fixed strength. They come before the softmax, so it sums to 1."""
        scoring = self.model.scoring
        if scoring.fit_tilt:
            return logits.log_softmax(-1)
        if scoring.memory:
            logits = logits + scoring.memory * memory_boost(logits.detach(), history)
        if scoring.tilt:
            logits = self.ngrams.tilt(logits, history, scoring.tilt)
        return logits.log_softmax(-1)
