import pytest

from model.config import TrainConfig
from model.train.schedule import Position, Schedule

GROWING = {"short_context_until": 0.1, "medium_context_until": 0.7}


def phases_of(**settings):
    schedule, at, phases = Schedule(TrainConfig(iterations=1000, **settings)), Position(), []
    while at.progress < 1:
        phases.append(schedule.begin_step(at))
        at.progress = at.step / 1000
    return phases


def test_the_published_schedule():
    schedule = Schedule(TrainConfig())

    def at(step):
        return schedule.phase(step, step / 5500)

    assert (at(0).rate, at(500).rate) == pytest.approx((1, 1))
    assert at(3000).rate == pytest.approx(0.5)
    assert [at(s).momentum for s in (0, 750, 1500, 5000)] == pytest.approx(
        [0.92, 0.955, 0.99, 0.99]
    )
    assert not at(1920).recurrent and at(1930).recurrent
    assert not at(4740).qat and at(4760).qat


def test_the_frontier_schedule_falls_over_its_last_share_and_stops_at_the_floor():
    schedule = Schedule(TrainConfig(warmdown_steps=20_000, warmdown_share=0.85, min_rate=0.1))
    rates = [schedule.phase(round(5000 * at), at).rate for at in (0.1, 0.15, 0.575, 0.915, 0.99)]
    assert rates == pytest.approx([1, 1, 0.5, 0.1, 0.1])


def test_a_short_run_still_starts_at_the_full_rate():
    schedule = Schedule(TrainConfig(iterations=4))
    assert [schedule.phase(step, step / 4).rate for step in range(4)] == [1, 0.75, 0.5, 0.25]


def test_progress_is_the_further_of_steps_and_clock_and_never_falls():
    schedule = Schedule(TrainConfig(iterations=100, max_seconds=12))
    assert schedule.progress(Position(step=80, seconds=6, setup_seconds=1), reserve=1) == 0.8
    assert schedule.progress(Position(step=10, seconds=6, setup_seconds=1), reserve=1) == 0.5
    assert schedule.progress(Position(step=10, seconds=6, progress=0.9), reserve=1) == 0.9
    assert schedule.progress(Position(step=10, seconds=6), reserve=20) == 1


def test_the_rate_warms_up_without_turning_qat_on():
    schedule = Schedule(TrainConfig(warmup_steps=10))
    phases = [schedule.phase(step, step / 20_000) for step in (0, 4, 9, 10)]
    assert [phase.rate for phase in phases] == pytest.approx([0.1, 0.5, 1, 1])
    assert not any(phase.qat for phase in phases)


def test_the_context_grows_twice_and_the_rate_climbs_back_each_time():
    grown, usual = phases_of(**GROWING), phases_of()
    assert [phase.context for phase in grown] == [1] * 100 + [2] * 600 + [3] * 300
    climb = [step / 32 for step in range(1, 33)]
    shares = [ours.rate / theirs.rate for ours, theirs in zip(grown, usual, strict=True)]
    assert shares == pytest.approx([1] * 100 + climb + [1] * 568 + climb + [1] * 268)
    assert [phase.qat for phase in grown] == [phase.qat for phase in usual]


def test_a_stage_ends_wherever_the_work_of_a_step_changes():
    stages = [(0.1, False, 1), (0.35, False, 2), (0.7, True, 2), (1, True, 3)]
    assert Schedule(TrainConfig(**GROWING)).stages() == stages
    assert Schedule(TrainConfig(recurrence_from=0)).stages() == [(1, True, 3)]


def test_the_climb_counts_steps_whatever_the_clock_does():
    schedule = Schedule(TrainConfig(warmdown_steps=0, **GROWING))
    at, rates = Position(step=700, context=1), []
    for at.progress in (0.09, 0.3, 0.3, 0.5, 0.9):
        rates.append(schedule.begin_step(at).rate)
    assert rates == [1, 1 / 32, 2 / 32, 3 / 32, 1 / 32]


def test_muons_decay_falls_over_the_last_three_tenths():
    phases = phases_of(last_decay_share=0.5)
    decays = [phases[step].decay for step in (0, 700, 850, 999)]
    assert decays == pytest.approx([1, 1, 0.75, 0.5], abs=0.002)
    assert {phase.decay for phase in phases_of()} == {1}
