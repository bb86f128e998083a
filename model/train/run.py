"""One run, from shards to a scored model file. Start at `run`."""

import hashlib
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from bese.errors import BeseError, cause_of
from model.config import MAX_SECONDS, TrainConfig
from model.eval.score import WORSE, Score, Scorer
from model.quant.budget import fit_model
from model.quant.modelfile import decode_model
from model.settings import flatten_config
from model.train.checkpoint import Checkpoint, CheckpointManager, Trained, read_checkpoint
from model.train.folder import Start
from model.train.init_from import require_start
from model.train.log import final_pass, package_versions
from model.train.loop import Training, diverged
from model.train.result import RunResult
from model.train.schedule import Position
from model.train.script import recipe_digest, sources_digest
from model.train.setup import Job, Setup, admit, set_up
from model.train.signals import on_stop_signals

MOST_THREADS = 16  # a container may be allowed far fewer cores than it sees
# At sound rates, the loss of the first few steps leaps to over twice a uniform guess's.
SETTLING_STEPS = 10


def run(job: Job, resume: bool) -> None:
    """Train, export, and score the exported file. Every rank calls it, and rank 0 writes."""
    config, data, folder, world, log = job.config, job.data, job.folder, job.world, job.log
    if admit(job, resume):
        return nothing_to_do(job)
    saved = world.on_first(lambda: latest_checkpoint(job))
    start = world.on_first(lambda: require_start(config, data, folder))
    # Checkpoints name their precision from version 3 on. Until then, a CPU trained in fp32.
    earlier = saved.position.precision or ("" if world.on_gpu else "fp32") if saved else ""
    began = time.perf_counter()
    setup = set_up(job, earlier)

    at = saved.position if saved else Position()
    checkpoints = CheckpointManager(folder, log, at.step)
    training = Training(setup, saved, start) if at.progress < 1 else None
    if training:
        training.warm_up()
        if config.train.compile_on_clock and not at.step:
            (waited,) = world.largest(time.perf_counter() - began)
            training.at.seconds = min(waited, config.train.max_seconds / 2)

    with ExitStack() as held:
        # Only now is anything written, so a run that cannot start leaves no folder.
        held.callback(log.close)
        starts = world.on_first(lambda: claim_folder(setup, at, resume, held))
        if not starts:
            return nothing_to_do(job)
        if training:
            saved = training.train(checkpoints)
        if world.on_first(lambda: checkpoints.outdated):
            held.enter_context(on_stop_signals(lambda number: None))
            log.line("warning: no file holds this training, so signals will not stop the run")
        assert saved
        trained = Trained.of(saved, config, data)
        log_end_of_training(setup, trained, resumed=not training)
        del training, saved  # the optimisers' memory is free for scoring

        pre_quant = score_unquantized(setup, trained)  # a diverged run is not worth exporting
        with saying_what_is_safe(checkpoints):
            blob = world.on_first(lambda: export(setup, trained, checkpoints))
        log_export(setup, blob)

        how = "--resume" if folder.checkpoint.exists() else "`bese-lm export`"
        again = checkpoints.advice(f"{how} with cheaper eval settings scores it again.")
        scores = score(setup, trained, blob, pre_quant, again)
        result = result_of(setup, trained, starts, blob, scores).to_json()
        too_slow = scores.seconds > MAX_SECONDS
        with saying_what_is_safe(checkpoints):
            world.on_first(
                lambda: checkpoints.finish(result, trained.encode(data.fingerprint), too_slow)
            )
    return None


def nothing_to_do(job: Job) -> None:
    job.world.on_first(job.folder.tidy)
    job.log.line(f"{job.folder.path} holds this run, finished. Nothing to do.")


def latest_checkpoint(job: Job) -> Checkpoint | None:
    """A run that has lost its model file may still have its weights."""
    paths = [path for path in (job.folder.checkpoint, job.folder.weights) if path.exists()]
    return read_checkpoint(paths[0], job.config, job.data) if paths else None


def claim_folder(setup: Setup, at: Position, resume: bool, held: ExitStack) -> list[Start]:
    """Locks it for as long as `held`. Returns nothing if another process has finished the run."""
    folder, log = setup.folder, setup.log
    held.enter_context(folder.locked())
    finished = folder.admit(setup.config, setup.data.fingerprint, resume)
    if finished or (folder.result.exists() and not at.step):
        return []
    folder.begin(setup.config, setup.script, at.step, at.progress == 1)
    folder.keep_readable(setup.readable)
    start = Start(setup.hardware, sources_digest(setup.script))
    starts = folder.add_start(start, first=not at.step)
    log.start()
    log.line(f"code_sha256:{hashlib.sha256(setup.script).hexdigest()}")
    log.line(f"sources_sha256:{start.sources_sha256}")
    return starts


def log_end_of_training(setup: Setup, trained: Trained, resumed: bool) -> None:
    log, folder = setup.log, setup.folder
    if resumed and not folder.checkpoint.exists():
        log.line(f"redone: export and scoring, from {folder.weights.name}, with no training")
        return
    if resumed:
        log.line(f"resumed after step {trained.steps}")
    log.line(f"finished steps:{trained.steps} train_time:{1000 * trained.seconds:.0f}ms")
    if 0 < setup.config.train.max_seconds < trained.seconds:
        log.line("warning: the machine stalled in a step, and the run is over its time cap")


@contextmanager
def saying_what_is_safe(checkpoints: CheckpointManager) -> Iterator[None]:
    try:
        yield
    except (BeseError, OSError) as error:
        folder = checkpoints.folder
        kept = folder.weights if folder.weights.exists() else folder.checkpoint
        safe = f"The trained weights are safe in {kept}: add --resume to export them again."
        cause = cause_of(error).removesuffix(".")
        raise BeseError(f"{cause}. {checkpoints.advice(safe)}") from error


def export(setup: Setup, trained: Trained, checkpoints: CheckpointManager) -> bytes:
    """On rank 0. Returns the model file as it is read back from the disk."""
    log, settings = setup.log, setup.config.export
    with idle_cores(setup):
        log.progress("export: preparing")
        quantizer = trained.quantizer(settings.method)
        blob, step = fit_model(trained.model, settings, setup.budget, quantizer, log.progress)
    checkpoints.write(setup.folder.model, blob)
    log.line(f"quantization_step:{step:.4f} qat_step:{setup.size.step:.4f}")
    return setup.folder.model.read_bytes()


@contextmanager
def idle_cores(job: Job) -> Iterator[None]:
    """torchrun gives each rank one thread. While the others wait for rank 0, it takes more."""
    before = torch.get_num_threads()
    if job.world.on_gpu and not job.config.train.threads:
        torch.set_num_threads(min(MOST_THREADS, os.cpu_count() or 1))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def log_export(job: Job, blob: bytes) -> None:
    log, kind = job.log, f"int{job.config.export.bits}+{job.config.export.used_coder}"
    log.line(f"Serialized model {kind}: {len(blob)} bytes")
    log.line(f"Code size: {len(job.script)} bytes")
    log.line(f"Total submission size {kind}: {len(blob) + len(job.script)} bytes")
    log.line(f"model_sha256:{hashlib.sha256(blob).hexdigest()}")


@dataclass(frozen=True)
class Scores:
    pre_quant: Score  # the plain pass, before quantisation
    roundtrip: Score  # the same, from the model file
    untilted: Score  # the final pass, before the tilts
    final: Score
    seconds: float


def shown(setup: Setup, name: str) -> Scorer:
    return replace(setup.scorer, show_progress=partial(setup.log.progress, name))


def score_unquantized(setup: Setup, trained: Trained) -> Score:
    """Refuses a model that is worse than a uniform guess even on its training text."""
    predictor, uniform = setup.predictor(trained.model), math.log(setup.data.vocab_size)
    found = shown(setup, "plain pass, unrounded").plain(predictor)
    most = uniform * max(WORSE, 1 + SETTLING_STEPS / trained.steps)
    if found.loss > most and setup.data.train:
        sample = Scorer(setup.data.train[0].tokens()[:16_384], 1, setup.world, may_compile=False)
        if (loss := sample.plain(predictor).loss) > most:
            raise diverged(f"its loss is {loss:.2f}, where a uniform guess has {uniform:.2f}")
    return found


def score(setup: Setup, trained: Trained, blob: bytes, pre_quant: Score, again: str) -> Scores:
    """Both passes, from the model file. `again` says how to score it with other settings."""
    config, log = setup.config, setup.log
    log.validation(trained.steps, trained.seconds, pre_quant)
    log.final("final_pre_quant_exact", pre_quant)
    name = f"final_int{config.export.bits}"  # as the challenge's logs have it
    way = "by_document" if config.eval.by_document else "sliding_window"

    began = time.perf_counter()
    predictor = setup.predictor(decode_model(blob, str(setup.folder.model)))
    roundtrip = shown(setup, "plain pass").plain(predictor)
    log.final(f"{name}_roundtrip_exact", roundtrip)
    try:
        untilted, final = shown(setup, "final pass").final(predictor, roundtrip)
    except BeseError as error:  # the eval settings are to blame
        raise BeseError(f"{error} {again}") from error
    seconds = time.perf_counter() - began

    log.final(f"{name}_{way}_no_tilt_exact", untilted)
    log.line(f"eval_time:{1000 * seconds:.0f}ms")
    if seconds > MAX_SECONDS:
        log.line(f"warning: scoring took over {MAX_SECONDS} s. {again}")
    for note in closing_notes(setup, trained, pre_quant):
        log.line(note)
    log.final(f"final_pass:{final_pass(config)}", final)
    log.final(f"{name}_{way}_exact", final)
    figures = {"final_val_bpb": final.bpb, "bytes_total": len(blob) + len(setup.script)}
    log.metrics(step=trained.steps, **figures, lossless=log.lossless)
    return Scores(pre_quant, roundtrip, untilted, final, seconds)


def closing_notes(job: Job, trained: Trained, pre_quant: Score) -> Iterator[str]:
    train = job.config.train
    planned = train.iterations != TrainConfig.iterations  # the default is only a ceiling
    share = 0 if train.compile_on_clock else 0.9 if planned else 0.05  # a wait is meant to end
    if trained.steps < share * train.iterations:
        yield (
            f"note: the clock ended training after {trained.steps:,} of {train.iterations:,} "
            f"steps. Each took {trained.seconds / trained.steps:.3g} s, and train.max_seconds is "
            f"{train.max_seconds:g}. Steps are slower on a busy machine."
        )
    if pre_quant.loss > math.log(job.data.vocab_size):
        yield "note: on the validation text, this model is worse than a uniform guess."
    if trained.best_step:
        yield (
            f"note: the text was too small for this run. The model has the weights of step "
            f"{trained.best_step:,} of {trained.steps:,}, which did best on text kept out of "
            "training. Give it more text, or fewer steps."
        )


def result_of(
    setup: Setup, trained: Trained, starts: list[Start], blob: bytes, scores: Scores
) -> RunResult:
    data, codes = setup.data, {start.sources_sha256 for start in starts}
    return RunResult(
        seed=setup.config.train.seed,
        steps=trained.steps,
        train_seconds=round(trained.seconds, 3),
        eval_seconds=round(scores.seconds, 3),
        val_loss=scores.final.loss,
        val_bpb=scores.final.bpb,
        no_tilt_val_bpb=scores.untilted.bpb,
        pre_quant_val_bpb=scores.pre_quant.bpb,
        roundtrip_val_bpb=scores.roundtrip.bpb,
        val_tokens=scores.final.tokens,
        val_bytes=scores.final.bytes,
        lossless=data.lossless,
        normalization=data.normalization,
        bytes_model=len(blob),
        bytes_code=len(setup.script),
        bytes_total=len(blob) + len(setup.script),
        parameters=setup.size.parameters,
        hardware="; ".join(dict.fromkeys(start.hardware for start in starts)),
        ranks=setup.world.size,
        compiled=setup.compiled,
        data=data.source,
        official_validation=data.official,
        val_text_id=data.val_text_id,
        data_fingerprint=data.fingerprint,
        model_sha256=hashlib.sha256(blob).hexdigest(),
        code_sha256=hashlib.sha256(setup.script).hexdigest(),
        code_versions=len(codes),
        init_from=setup.config.train.init_from,
        recipe_sha256=recipe_digest(setup.script, flatten_config(setup.config), codes),
        preparation=data.preparation,
        packages=package_versions(),
    )
