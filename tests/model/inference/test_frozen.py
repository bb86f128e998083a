"""What sampling learns from a prompt, its cache, and the replayed step against the plain pass."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from model.eval.predictor import Predictor
from model.eval.reader import Reader
from model.inference.frozen import FrozenModel
from model.nn.context import Context
from model.nn.gpt import GPT
from tests.model.eval.helpers import Convolving, exact
from tests.model.support import ADAPTING, CARRYING, COPYING, CPU, random_model, random_tokens

NO_LORA = {"eval.ttt_rank": 0}


class Unusual(GPT):
    """Operators that the fused loop lacks, and writes into a new tensor."""

    def head(self, x, sites):
        more = torch.zeros(x.shape)
        more[..., :5] += x[..., 5:10].cumsum(-1).sin()
        return super().head(x + more * x.max(-1, keepdim=True).values, sites)


class Branching(GPT):
    def head(self, x, sites):
        return super().head(x.where(x[..., :1] > 0, -x) if x.sum() else x, sites)


def whole_pass(frozen, row, ids):
    window = frozen.windows[row]
    tokens = torch.tensor([ids[window.start :]])
    sites = frozen.reader.sites(1) if window.adapted else None
    logits = frozen.predictor.logits(tokens, 1, Context(), sites)
    return frozen.predictor.log_probs(logits, tokens)[0, 0].numpy()


@pytest.mark.parametrize("repeats", [12, 60], ids=["short", "long"])
def test_lora_learns_from_the_prompt_and_then_stands_still(repeats):
    prompt, drawn = [1, *[7, 8, 9] * repeats], [20, 21] * 20
    learned, plain = (
        FrozenModel(Predictor(random_model(ADAPTING | mode), CPU), prompt) for mode in ({}, NO_LORA)
    )
    first = learned.log_probs({0: prompt})[0]
    assert first[7] > plain.log_probs({0: prompt})[0][7] + 1
    for count in range(1, len(drawn)):
        learned.log_probs({0: prompt + drawn[:count]})
    assert learned.log_probs({0: prompt})[0] == pytest.approx(first, abs=1e-5)


def test_each_token_at_the_end_of_a_long_prompt_is_read_once(monkeypatch):
    spans = []
    monkeypatch.setattr(Reader, "read", lambda self, span, *_: spans.append(span))
    FrozenModel(exact(ADAPTING | {"eval.ttt_chunk": 4}), random_tokens(9000).tolist())
    assert sum(span.end - span.start for span in spans) == 4095 and len(spans) == 4096 / 16


@pytest.mark.parametrize("network", [None, Convolving])
def test_the_cache_gives_the_whole_pass_after_any_step_back(network):
    frozen, ids = FrozenModel(exact(COPYING, network), [1]), [1, *random_tokens(40).tolist()]
    later = (ids[:end] for end in (3, 15, 16, 17, 15, 40))
    for context in (ids[:5], ids[:9], [*ids[:6], 9, 9], *later):
        found = frozen.log_probs({0: context})[0]
        assert len(context) - frozen.windows[0].start >= min(len(context), 7)
        assert found == pytest.approx(whole_pass(frozen, 0, context), abs=1e-9)


RECIPE = {"model.two_lanes": True, "model.smear_gate": True, "model.skips": "gated"}


@pytest.mark.parametrize(
    ("settings", "network", "rows"),
    [
        ({}, None, 1),
        (ADAPTING, Convolving, 3),
        (CARRYING | RECIPE | COPYING | {"model.head_gate": True}, None, 1),
        (CARRYING | {"model.skips": "dense", "model.activation": "swiglu"}, None, 3),
        ({}, Unusual, 1),
        ({}, Branching, 2),
    ],
)
def test_replayed_steps_give_the_whole_pass(settings, network, rows, monkeypatch):
    """Rows differ in length, their windows move, the last opens a document, and one rests."""
    monkeypatch.setattr("model.inference.frozen.KEYS_AT_ONCE", 12)
    trained, prompt = random_model(settings), [1, *[7, 8, 9] * 6]
    trained = replace(trained, architecture=network or trained.architecture)
    frozen = FrozenModel(Predictor(trained, CPU), prompt)
    frozen.log_probs({0: prompt})
    frozen, texts = frozen.branch(rows), [prompt + [5] * row for row in range(rows)]
    for step, tokens in enumerate(random_tokens(22, rows).tolist()):
        tokens[-1] = 1 if step == 12 else tokens[-1]
        resting = rows > 1 and 6 < step < 10
        asked = {row: [*texts[row], tokens[row]] for row in range(resting, rows)}
        for row, found in frozen.log_probs(asked, hurry=True).items():
            texts[row] = asked[row]
            np.testing.assert_allclose(found, whole_pass(frozen, row, texts[row]), atol=1e-4)
    back = [*texts[0][:-3], 9, 9]  # as in token healing
    found = frozen.log_probs({0: back})[0]
    np.testing.assert_allclose(found, whole_pass(frozen, 0, back), atol=1e-4)
    assert {bool(each) for each in frozen.replays.values()} == {network is not Branching}
