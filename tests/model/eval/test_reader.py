"""The rules that every way of scoring keeps, and that the schedules of the pass agree."""

import json
import weakref

import numpy as np
import pytest
import torch

from model.eval import replay
from model.eval.predictor import Predictor
from model.eval.reader import Reader, SequentialPass, text_spans
from model.inference.compress import Compressor
from model.nn.context import Cache
from tests.model.eval.helpers import (
    Convolving,
    exact,
    in_order,
    nats,
    scorer_of,
    write_model,
)
from tests.model.support import (
    ADAPTING,
    BOS,
    BY_DOCUMENT,
    CARRYING,
    COPYING,
    CPU,
    LEARNING,
    PHASES,
    documents,
    one_at_a_time,
    random_model,
    random_predictor,
    random_tokens,
)

MODES = {
    "windows, fitted": {"eval.fit_tilt": True, "eval.batch_tokens": 48},
    "documents, fitted": BY_DOCUMENT | {"eval.fit_tilt": True, "eval.memory": 1.0},
    "fixed": ADAPTING | {"eval.memory": 1.0},
    "fixed, cached": ADAPTING | {"eval.ttt_cache": True},
    "learned": LEARNING | {"eval.ttt_cache": False},
    "learned, cached": LEARNING | {"model.skips": "dense", "eval.stride": 16},
    "phases": BY_DOCUMENT | PHASES,
    "all": CARRYING | COPYING,
    "all, edited": CARRYING,
}
STREAM = np.concatenate(documents(6, 0, 27, 3, 18))


def predictor_of(name, changes=()):
    network = Convolving if "edited" in name else None
    return exact({"model.layers": 2} | MODES[name] | dict(changes), network)


def test_chunks_follow_the_position_and_never_the_length():
    model = random_model(LEARNING)
    spans = list(text_spans(model, 36))
    assert [span.end for span in spans] == [5, 10, 15, 16, 24, 32, 36]
    assert all(list(text_spans(model, n))[:-1] == spans[:4] for n in range(17, 25))


@pytest.mark.parametrize("name", ["windows, fitted", "fixed", "learned, cached", "all, edited"])
def test_no_prediction_depends_on_its_target_a_later_token_or_a_length(name):
    predictor = predictor_of(name)
    before = in_order(predictor, STREAM)
    for place, token in [(3, 100), (7, 100), (14, BOS), (25, 100), (37, 100), (48, BOS)]:
        changed = STREAM.copy()
        changed[place] = token  # which moves a document's end, if it is a BOS or replaces one
        after = in_order(predictor, changed)
        torch.testing.assert_close(after[:place], before[:place], atol=1e-7, rtol=0)
        assert not torch.allclose(after[place], before[place], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", MODES)
def test_batches_by_length_and_single_tokens_agree_with_the_order_of_the_text(name):
    predictor, tokens = predictor_of(name), torch.from_numpy(STREAM)[None]
    expected = in_order(predictor, STREAM)
    torch.testing.assert_close(expected.exp().sum(-1), torch.ones(len(expected)).double())
    of_targets = expected.gather(1, tokens[0, 1:, None])[:, 0].numpy()
    # The batched tilt keeps its features in 16 bits.
    error = 2e-3 if predictor.model.scoring.fitted else 1e-7
    assert scorer_of(STREAM).log_probs(predictor) == pytest.approx(of_targets, abs=error)
    decoder = SequentialPass(predictor, 1)
    steps = [decoder.log_probs(tokens[:, :n])[0] for n in range(3, len(STREAM))]
    torch.testing.assert_close(torch.stack(steps), expected[2:], atol=1e-9, rtol=0)


@pytest.mark.parametrize("name", ["fixed", "learned, cached", "all, edited"])
def test_replays_give_the_predictions_of_plain_calls_also_after_a_phase(name, monkeypatch):
    monkeypatch.setattr("model.eval.tilt.MEMORY_HORIZON", 4)  # so that a history's length recurs
    monkeypatch.setattr("model.eval.reader.MEMORY_REACH", 20)
    predictor = predictor_of(name, {"eval.stride": 8, "eval.batch_tokens": 999})
    stream = np.concatenate(documents(42, 41, 50))
    expected, of_targets = in_order(predictor, stream), scorer_of(stream).log_probs(predictor)

    real, replayed = replay.Replay.__call__, []
    monkeypatch.setattr(replay.Replay, "__call__", lambda *call: replayed.append(1) or real(*call))
    monkeypatch.setattr(replay, "PLAIN_CALLS", 1)
    monkeypatch.setattr("model.eval.reader.FEW_STRIDES", 5)
    assert scorer_of(stream).log_probs(predictor) == pytest.approx(of_targets, abs=1e-7)
    assert replayed
    replayed.clear()
    decoder, tokens = SequentialPass(predictor, 1, len(stream)), torch.from_numpy(stream)[None]
    steps = [decoder.log_probs(tokens[:, :n])[0] for n in range(1, len(stream))]
    torch.testing.assert_close(torch.stack(steps), expected, atol=1e-9, rtol=0)
    assert replayed


@pytest.mark.parametrize("stride", [1, 5, 16])
def test_single_tokens_are_predicted_in_the_windows_of_scoring(stride):
    predictor = random_predictor({"eval.stride": stride, "model.layers": 1})
    decoder, tokens = SequentialPass(predictor, 1), random_tokens(1, 36)
    losses = [-decoder.log_probs(tokens[:, :n])[0, tokens[0, n]].item() for n in range(1, 36)]
    assert losses == pytest.approx(one_at_a_time(predictor, tokens[0], stride)[:, 1], abs=1e-4)


@pytest.mark.parametrize("name", [*MODES][2:])
def test_at_rate_zero_it_is_plain_scoring_and_at_a_real_rate_it_gains(name):
    plain = nats(predictor_of(name, {"eval.ttt_rank": 0, "eval.global_documents": 0}), STREAM)
    still = nats(predictor_of(name, {"eval.ttt_rate": 0, "eval.global_rate": 0}), STREAM)
    assert still == pytest.approx(plain, abs=1e-5)
    assert nats(predictor_of(name), STREAM)[0] < 0.98 * plain[0]


@pytest.mark.parametrize("name", ["windows, fitted", "fixed", "all, edited"])
def test_several_documents_compress_to_their_score_and_come_back(name, tmp_path):
    texts = ["the cat sat on the mat; " * 2, "", "é\n日", "a cat sat on the mat, " * 2, "the end"]
    network = predictor_of(name).model
    compressor = Compressor(write_model(tmp_path, random_model()).read_bytes(), "model", CPU)
    compressor.model = network
    packed = compressor.compress(texts, "texts", network.scoring)
    stream = compressor.tokenizer.encode_stream(texts)
    implied = nats(Predictor(network, CPU), stream)[1] / np.log(256)
    assert 0.99 * implied < len(packed) - 36 < 1.01 * implied + 8
    lines = compressor.decompress(packed, "packed").decode().splitlines()
    assert [json.loads(line)["text"] for line in lines] == texts


def test_with_the_cache_each_token_is_run_once_and_again_for_each_move_of_the_window(monkeypatch):
    real, runs = Predictor.logits, []

    def logits(predictor, tokens, *rest):
        runs.append(tokens.shape[1])
        return real(predictor, tokens, *rest)

    reader = Reader(random_predictor(LEARNING))
    monkeypatch.setattr(Predictor, "logits", logits)
    reader.learn_from(random_tokens(1, 33))
    assert runs == [5, 5, 5, 1, 8, 8, 8, 8]


def test_a_decoder_keeps_two_caches_at_most(monkeypatch):
    alive, real = weakref.WeakSet(), Cache.__init__
    monkeypatch.setattr(
        Cache, "__init__", lambda cache, *size: real(cache, *size) or alive.add(cache)
    )
    decoder, tokens = SequentialPass(predictor_of("learned, cached"), 1), random_tokens(1, 24)
    for known in range(1, 25):
        decoder.log_probs(tokens[:, :known])
        assert 0 < len(alive) <= 2


def test_a_phase_learns_only_from_the_documents_before_it_and_leaves_the_predictor_alone():
    predictor, second = predictor_of("phases"), np.flatnonzero(STREAM == BOS)[2]
    plain = predictor_of("phases", {"eval.global_documents": 0})
    same = torch.isclose(in_order(predictor, STREAM), in_order(plain, STREAM), atol=1e-3)
    assert same.all(1).tolist() == [place < second for place in range(len(STREAM) - 1)]
    assert nats(predictor, STREAM) == nats(predictor, STREAM)
