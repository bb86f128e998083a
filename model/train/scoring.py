"""The third stage of a run: from the model file to its scores."""

import time
from dataclasses import dataclass

from model.config import MAX_SECONDS
from model.evaluate.score import Score
from model.export.modelfile import decode_model
from model.train.exporting import Exported
from model.train.kept import Trained
from model.train.setup import Setup
from model.train.statements import final_pass


@dataclass(frozen=True)
class Scores:
    pre_quant: Score  # the plain pass, before rounding
    roundtrip: Score  # the same, from the model file
    untilted: Score  # the final pass, before the tilts
    final: Score
    seconds: float

    @property
    def too_slow(self) -> bool:
        return self.seconds > MAX_SECONDS


def score_unrounded(setup: Setup, trained: Trained) -> Score:
    return setup.scorer.plain(setup.predictor(trained.model))


def score_stage(setup: Setup, trained: Trained, exported: Exported, pre_quant: Score) -> Scores:
    log, scorer, keeper = setup.log, setup.scorer, setup.keeper
    name = f"final_int{setup.config.export.bits}"
    log.validation(trained.steps, trained.seconds, pre_quant)
    log.final("final_pre_quant_exact", pre_quant)

    began = time.perf_counter()
    predictor = setup.predictor(decode_model(exported.blob, str(keeper.folder.model)))
    roundtrip = scorer.plain(predictor)
    log.final(f"{name}_roundtrip_exact", roundtrip)
    scores = Scores(pre_quant, roundtrip, *scorer.final(predictor), time.perf_counter() - began)
    log.final(f"{name}_sliding_window_no_tilt_exact", scores.untilted)
    log.line(f"eval_time:{1000 * scores.seconds:.0f}ms")
    if scores.too_slow:
        log.line(f"warning: scoring took over {MAX_SECONDS} s. {keeper.how_to_score_again()}")
    log.final(f"final_pass:{final_pass(setup.config)}", scores.final)
    log.final(f"{name}_sliding_window_exact", scores.final)
    figures = {"final_val_bpb": scores.final.bpb, "bytes_total": exported.bytes_total}
    log.metrics(step=trained.steps, **figures, lossless=log.lossless)
    return scores
