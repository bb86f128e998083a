"""The most frequent follower of each token, and of frequent pairs of tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

NO_FOLLOWER = -1


@dataclass(frozen=True)
class NgramTable:
    after_token: Tensor  # (vocab,)
    pairs: Tensor  # (n,), ascending: earlier token * vocab + later token
    after_pair: Tensor  # (n,)

    @staticmethod
    def empty(vocab_size: int) -> "NgramTable":
        none = torch.zeros(0, dtype=torch.int64)
        return NgramTable(torch.full((vocab_size,), NO_FOLLOWER), none, none)

    def fits(self, vocab_size: int) -> bool:
        """Whether a table that was read from a file is one for this vocabulary."""
        found = [(part.dtype, *part.shape) for part in vars(self).values()]
        if found != [(torch.int64, n) for n in (vocab_size, *[self.pairs.numel()] * 2)]:
            return False
        followers = torch.cat([self.after_token, self.after_pair])
        return torch.equal(followers, followers.clamp(NO_FOLLOWER, vocab_size - 1))

    def to(self, device: torch.device) -> "NgramTable":
        return NgramTable(*(part.to(device) for part in vars(self).values()))

    def followers(self, tokens: Tensor, last: int) -> Tensor:
        """(batch, last, 2): both guesses at the token after each of the `last` positions."""
        tail = pad(tokens, (1, 0), value=-1)[:, -last - 1 :]  # no pair has a negative key
        by_token = self.after_token[tail[:, 1:]]
        by_pair = torch.full_like(by_token, NO_FOLLOWER)
        if len(self.pairs):
            keys = tail[:, :-1] * len(self.after_token) + tail[:, 1:]
            place = torch.searchsorted(self.pairs, keys).clamp(max=len(self.pairs) - 1)
            by_pair = torch.where(self.pairs[place] == keys, self.after_pair[place], by_pair)
        return torch.stack([by_token, by_pair], dim=-1)

    def tilt(self, logits: Tensor, tokens: Tensor, strength: float) -> Tensor:
        """`logits`, which end where `tokens` end, raised by `strength` for each guess."""
        guesses = self.followers(tokens, logits.shape[1])
        boost = (guesses != NO_FOLLOWER).to(logits.dtype) * strength
        return logits.scatter_add(2, guesses.clamp(min=0), boost)
