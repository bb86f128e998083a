"""The rules of a plan, with no training."""

from itertools import product

import pytest

from model.recipes import CONFIG_FOLDER, load_config
from model.train.own_text import Script
from model.train.plan import Budget, Corpus, config_of, file_bytes, plan
from model.train.wish import LEAST_SIZE

CORE, MB = 9e10, 10**6


def planned(budget, corpus, asked=()):
    return config_of(plan(budget, corpus, dict(asked)), dict(asked))


def test_eight_h100s_get_a_network_and_a_batch_near_the_records():
    config = planned(Budget(600, 16 * MB, 8 * 7e14, 0, 8), Corpus(8e9))
    theirs = load_config(CONFIG_FOLDER / "frontier.toml", {"model.vocab_size": 8192})
    assert config.model.repeated_layers() == theirs.model.repeated_layers()
    for name in ("vocab_size", "width", "layers", "heads", "kv_heads", "mlp_width", "seq_len"):
        assert getattr(config.model, name) == getattr(theirs.model, name)
    for name in ("batch_tokens", "matrix_lr", "weight_decay", "momentum", "momentum_steps"):
        assert 0.6 < getattr(config.train, name) / getattr(theirs.train, name) < 1.5, name
    assert config.train.compile and not config.train.dropout and config.export.method == "trellis"


def test_the_desk_track_gets_the_network_that_did_best_on_an_fp32_core():
    model = planned(Budget(300, 320_000, CORE), Corpus(4.4e6)).model
    assert (model.layers, model.width, model.vocab_size) == (4, 96, 1024)


def test_every_budget_gives_a_valid_config_whose_file_should_fit():
    machines = (CORE, 1, 1), (3e13, 0, 1), (2e15, 0, 3)
    sizes, texts = (LEAST_SIZE, 10**5, 16 * MB, 10**9), (300, 3e5, 1e11)
    for seconds, size, machine, tokens in product((1, 86_400), sizes, machines, texts):
        config = planned(Budget(seconds, size, *machine), Corpus(tokens))
        assert file_bytes(config.model) <= size == config.export.max_model_bytes
        assert config.model.head_width % 8 == 0


def test_more_minutes_or_more_text_never_give_a_narrower_network():
    by_time = [planned(Budget(s, 16 * MB, CORE), Corpus(1e8)) for s in (6, 60, 299, 600, 3e4)]
    by_text = [planned(Budget(3e4, 16 * MB, CORE), Corpus(n)) for n in (1e3, 1e5, 1e7)]
    for configs in by_time, by_text:
        widths = [each.model.width for each in configs]
        assert widths == sorted(widths) and widths[0] < widths[-1]
    assert [each.train.compile for each in by_time] == [False, False, False, True, True]


def test_fast_products_buy_less_than_their_share_and_make_compiling_pay_sooner():
    usual, bf16 = (Budget(180, 16 * MB, rate) for rate in (CORE, 5 * CORE))
    assert 1.4 < bf16.flops_if(False, 96) / usual.flops_if(False, 96) < 2.4  # as measured
    assert bf16.compiles(96) and not usual.compiles(96)


def test_text_that_is_read_often_is_regularised_and_not_read_without_end():
    once, often = (planned(Budget(180, MB, CORE), Corpus(n)).train for n in (1e7, 1e4))
    assert often.weight_decay > 10 * once.weight_decay and often.dropout > 0 == once.dropout
    assert often.iterations * often.batch_tokens < 100 * 1e4


def test_test_time_training_is_left_out_where_it_would_outlast_the_minutes():
    corpora = (Corpus(1e6, 1024, n, n) for n in (10**4, 10**6))
    assert [planned(Budget(60, MB, CORE), each).eval.ttt_rank for each in corpora] == [32, 0]


def test_a_script_of_many_characters_gets_a_token_for_each():
    chinese = "".join(map(chr, range(0x4E00, 0x4E00 + 640))).encode()
    assert Script.of([chinese * 8, b"a" * 15_357, "é".encode(), b"b"]) == (15_358 / 30_720, 640)
    few, many = (planned(Budget(60, MB, CORE), Corpus(1e5, letters=n)).model for n in (0, 640))
    assert many.vocab_size == few.vocab_size + 640


def test_the_rest_suits_what_is_asked():
    asked = {"model.width": 256, "model.seq_len": 100}
    config = planned(Budget(60, 16 * MB, CORE), Corpus(1e6), asked)
    assert (config.model.width, config.model.head_width, config.eval.stride) == (256, 64, 50)


@pytest.mark.parametrize("width, context", [(512, 512), (256, 100), (64, 4096)])
def test_a_plan_around_what_is_asked_is_a_valid_config_by_itself(width, context):
    asked = {"model.width": width, "model.seq_len": context}
    settings = plan(Budget(60, 16 * MB, CORE), Corpus(1e6), asked)
    assert config_of(settings, {}) == config_of(settings, asked)


def test_layers_that_are_asked_to_loop_do_so():
    config = planned(Budget(60, 16 * MB, CORE), Corpus(1e6), {"model.loop_layers": 2})
    assert config.train.recurrence_from == 0.35


def test_threads_buy_less_than_as_many_ranks():
    one, threads, ranks = (
        Budget(60, MB, cores * 5 * CORE, cores, count).flops_if(False, 96)
        for cores, count in ((1, 1), (2, 1), (2, 2))
    )
    assert 1.3 < threads / one < 1.6 and ranks == pytest.approx(2 * one)
