"""Padding changes nothing for the real tokens, wherever it stands."""

import torch

from model.nn.context import Context
from model.nn.history import PaddedHistory
from tests.model.eval.helpers import Convolving, exact
from tests.model.support import COPYING, random_tokens


def test_padded_rows_in_chunks_are_the_rows_alone():
    network, tokens = exact(COPYING, Convolving).network, random_tokens(4, 12)
    masks = ["111111111111", "000001111111", "111100000000", "011001011101"]
    real = torch.tensor([[digit == "1" for digit in mask] for mask in masks])
    positions, past, parts = (real.cumsum(1) - 1).where(real, -1), [], []
    for start, end in ((0, 4), (4, 5), (5, 12)):
        history = PaddedHistory(past, positions[:, :end])
        parts.append(network(tokens[:, start:end], history))
        past = history.present
    for row, kept, logits in zip(tokens, real, torch.cat(parts, 1), strict=True):
        torch.testing.assert_close(logits[kept], network(row[kept][None], Context())[0])
        assert logits.isfinite().all()
