"""One run, from shards to a scored model file."""

import hashlib
import json
import platform
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bese.data.dataset import Dataset
from bese.errors import BeseError
from model.config import MAX_SECONDS, Config
from model.evaluate.predictor import Predictor
from model.evaluate.score import Scorer
from model.export.budget import COARSEST_STEP, fit_model, plan_size
from model.export.gptq import CalibratedRounding, Calibration
from model.export.modelfile import TrainedModel, decode_model
from model.nn.kernels import compiler_problem
from model.nn.ngram import NgramTable
from model.train.calibration import CalibrationPlan
from model.train.checkpoint import Checkpoint, decode_checkpoint
from model.train.clock import Clock
from model.train.entrants import select_kernels
from model.train.folder import RunFolder, logged_values
from model.train.keeper import Keeper, sentence
from model.train.loader import ShardLoader, TokenRing
from model.train.loop import TrainingLoop, warm_up
from model.train.ngrams import count_ngrams
from model.train.result import RunResult
from model.train.runlog import Monitor, RunLog
from model.train.schedule import Position, Schedule
from model.train.startup import (
    configure_torch,
    matrix_rate,
    require_coder,
    require_memory,
    verify_shards,
)
from model.train.terminal import on_stop_signals
from model.train.trainer import Trainer
from model.world import World, enough_memory

SIDE_WORK_SHARE = 0.05  # of the clock, at most, for counting n-grams and again for calibrating


class Run:
    """`script` is the submission's train_gpt.py, whose bytes count against the cap."""

    def __init__(
        self,
        config: Config,
        data: Dataset,
        script: bytes,
        folder: RunFolder,
        world: World,
        monitors: Sequence[Monitor],
    ) -> None:
        self.config, self.data, self.script = config, data, script
        self.folder, self.world = folder, world
        self.log = RunLog(config, folder, [] if world.rank else monitors, data.lossless)
        self.keeper = Keeper(folder, self.log)
        self.budget = config.export.model_budget(len(script))
        self.position = Position()
        self.calibration: Calibration = {}
        stream = np.concatenate([shard.tokens() for shard in data.val])
        self.scorer = Scorer(stream, data.val_bytes, world, config.train.compile)

    def execute(self, resume: bool) -> None:
        config, folder, world = self.config, self.folder, self.world
        if world.on_first(lambda: folder.admit(config, self.data.fingerprint, resume)):
            self.log.line(f"{folder.path} holds this run, finished. Nothing to do.")
            return
        world.on_all(lambda: verify_shards(self.data, world))
        self.trainer = self.build_trainer()
        with ExitStack() as held:
            held.callback(self.log.close)
            with enough_memory("train.micro_batch_tokens"):
                self.train(resume, held)
            result = self.export_and_score()
            world.on_first(lambda: self.finish(result))

    def build_trainer(self) -> Trainer:
        config, data, world, say = self.config, self.data, self.world, self.log.line
        configure_torch(config.train.threads, world)
        self.plan = plan = plan_size(config, data.tokenizer, self.budget)
        require_memory(plan.parameters, world)
        world.on_all(lambda: require_coder(config.export.coder))
        problem = compiler_problem(world.device) if config.train.compile else None
        self.compiled = config.train.compile and not problem
        with enough_memory("train.micro_batch_tokens"):
            self.selection = selection = select_kernels(config, world, self.compiled)
        kernels = selection.kernels
        say(f"seed:{config.train.seed} world_size:{world.size} hardware:{world.hardware()}")
        say(f"max_wallclock_seconds:{config.train.max_seconds:g}")
        say(f"python:{platform.python_version()} torch:{torch.__version__}")
        say(f"dtype:{str(kernels.dtype).removeprefix('torch.')} attention:{selection.attention}")
        for line in selection.report:
            say(line)
        self.log.matrix_rate = matrix_rate(world, kernels.dtype)
        say(f"matrix_rate:{self.log.matrix_rate / 1e12:.3f}TFLOP/s")
        say(f"data:{json.dumps(data.source)} normalization:{data.normalization}")
        say(f"tokenizer:{data.kind} vocab_size:{data.vocab_size} lossless:{data.lossless}")
        say(f"train_tokens:{sum(shard.count for shard in data.train)}")
        say(f"val_tokens:{len(self.scorer.stream) - 1} val_bytes:{data.val_bytes}")
        say(f"official_validation:{data.official}")
        say(f"model_params:{plan.parameters} planned_bits_per_weight:{plan.bits:.2f}")
        if plan.step == COARSEST_STEP:
            say(f"warning: this model may not fit in {self.budget:,} bytes, and then cannot export")
        if problem:
            say(f"warning: no working C++ compiler, so the run is uncompiled ({problem})")
        say(f"compiled:{self.compiled}")
        return Trainer(config, world, kernels, plan.step, self.compiled)

    def train(self, resume: bool, held: ExitStack) -> None:
        config, world = self.config, self.world
        restored = resume and self.restore()
        if self.position.progress == 1:  # only export and scoring are left
            world.on_first(lambda: self.open_folder(resume, held))
            return
        at, schedule = self.position, Schedule(config.train)
        loader = ShardLoader(TokenRing(self.data.train), config, world)
        plan = CalibrationPlan(config, self.trainer.model, loader, world)
        start_clock = self.prepare_clock(loader, schedule, plan, must_fit=not restored)
        world.on_first(lambda: self.open_folder(resume, held))
        signals: list[int] = []  # collected, so that the ranks stop together between two steps
        with on_stop_signals(signals.append):
            clock = start_clock()
            if restored:  # the steps may be slower here than where the run began
                at.progress = schedule.progress(at, clock.reserve())
            else:
                self.ngrams = world.on_first(lambda: self.count(loader.ring, clock))
                at.seconds = at.setup_seconds = clock.read()[0]
            self.log.last_row_seconds = at.seconds
            actions = self.validate, partial(self.calibrate, plan, clock), self.save
            TrainingLoop(self.trainer, loader, schedule, clock, at, self.log, *actions).run(signals)
            # If no file holds the finished training, nothing may stop its export.
            must_export = not world.on_first(self.keeper.secure) and at.progress == 1
            number = int(world.largest(max(signals, default=0))[0])
            if number and not must_export:
                advice = self.keeper.advice("Add --resume to the command to go on.")
                self.log.line(f"stopped after step {at.step}. {advice}")
                world.gather(None)  # no rank leaves before rank 0 has said so
                sys.exit(128 + number)
        if must_export:
            held.enter_context(on_stop_signals(signals.append))
            self.log.line("warning: no file holds this training, so signals will not stop the run")

    def prepare_clock(
        self, loader: ShardLoader, schedule: Schedule, plan: CalibrationPlan, must_fit: bool
    ) -> Callable[[], Clock]:
        """Compile and time the work that is to come. Returns what starts the clock."""
        cap, step_guess, wrap_up = self.config.train.max_seconds, 0.0, 0.0
        warming = self.compiled or cap or self.world.on_gpu  # where kernels build on first use
        if warming:
            step_guess = warm_up(self.trainer, loader, schedule)
        if warming and self.config.export.method == "gptq":
            wrap_up = plan.rehearse(schedule.recurrence_states()[-1], SIDE_WORK_SHARE * cap)
        start_clock = partial(Clock, self.world, cap, self.position.seconds, step_guess, wrap_up)
        if must_fit and 0 < cap * (1 - 4 * SIDE_WORK_SHARE) < start_clock().reserve():
            raise BeseError(
                f"train.max_seconds is {cap:g}, too short for steps of about {step_guess:.2f} s. "
                "Raise it, set it to 0 for no cap, or lower train.batch_tokens."
            )
        return start_clock

    def count(self, ring: TokenRing, clock: Clock) -> NgramTable:
        limit = SIDE_WORK_SHARE * clock.cap or float("inf")
        return count_ngrams(ring, self.config, self.world.device, lambda: clock.seconds() < limit)

    def calibrate(self, plan: CalibrationPlan, clock: Clock) -> None:
        if self.config.export.method == "gptq":
            self.trainer.model.load_state_dict(self.trainer.average)  # what is exported
            self.calibration = plan.run(self.position.step, self.position.recurrent, clock)
            self.log.line(f"calibration_tokens:{self.calibration['tokens']:.0f}")

    def restore(self) -> bool:
        path = self.folder.checkpoint
        blob = self.world.on_first(lambda: path.read_bytes() if path.exists() else None)
        if blob is None:
            return False
        checkpoint = decode_checkpoint(blob, str(path))
        self.folder.require_data(checkpoint.data_fingerprint, self.data.fingerprint)
        self.trainer.restore(checkpoint.state)
        self.position, self.ngrams = checkpoint.position, checkpoint.ngrams
        self.calibration, self.keeper.saved_step = checkpoint.calibration, self.position.step
        self.log.line(f"resumed after step {self.position.step}")
        return True

    def open_folder(self, resume: bool, held: ExitStack) -> None:
        held.enter_context(self.folder.claim(self.config, self.script, self.position.step, resume))
        self.log.start()
        self.log.line(f"code_sha256:{hashlib.sha256(self.script).hexdigest()}")
        # A resumed run may change some settings, so the code is also named without them.
        sources = re.sub(rb'(?s)\nCONFIG = """.*?"""', b"", self.script, count=1)
        self.log.line(f"sources_sha256:{hashlib.sha256(sources).hexdigest()}")

    def checkpoint(self) -> Checkpoint:
        """All ranks must call it."""
        state, fingerprint = self.trainer.state(), self.data.fingerprint
        return Checkpoint(self.position, fingerprint, state, self.ngrams, self.calibration)

    def save(self) -> None:
        checkpoint = self.checkpoint()
        self.world.on_first(lambda: self.keeper.save(checkpoint.encode(), self.position.step))

    def snapshot(self, weights: dict[str, Tensor]) -> TrainedModel:
        config, recurrent = self.config, self.position.recurrent
        on_cpu = {name: weight.detach().cpu() for name, weight in weights.items()}
        return TrainedModel(
            config.model, config.eval, recurrent, on_cpu, self.ngrams, self.data.tokenizer
        )

    def predictor(self, model: TrainedModel) -> Predictor:
        return Predictor(model, self.world.device, self.selection.for_scoring)

    def validate(self) -> None:
        predictor = self.predictor(self.snapshot(self.trainer.weights))
        self.log.validation(self.position.step, self.position.seconds, self.scorer.plain(predictor))

    def failure(self, error: BeseError | OSError) -> BeseError:
        """An error after training, with what is left of the training."""
        safe = f"The trained weights are safe in {self.folder.checkpoint}"
        advice = self.keeper.advice(f"{safe}: add --resume to export them again.")
        return BeseError(f"{sentence(error)} {advice}")

    def rounding(self, model: TrainedModel) -> CalibratedRounding | None:
        return CalibratedRounding(model.weights, self.calibration) if self.calibration else None

    def export(self, model: TrainedModel) -> bytes:
        """Write the model file, and return what the disk then holds."""
        try:
            blob, step = fit_model(model, self.config.export, self.budget, self.rounding(model))
            written = self.keeper.put(self.folder.model, blob)
        except (BeseError, OSError) as error:
            raise self.failure(error) from error
        self.log.line(f"quantization_step:{step:.4f} qat_step:{self.plan.step:.4f}")
        return written.read_bytes()

    def export_and_score(self) -> RunResult:
        data, world, log, at = self.data, self.world, self.log, self.position
        log.line(f"finished steps:{at.step} train_time:{1000 * at.seconds:.0f}ms")
        if 0 < self.config.train.max_seconds < at.seconds:
            log.line("warning: the machine stalled in a step, and the run is over its time cap")
        averaged = self.snapshot(self.trainer.average)
        blob = world.on_first(lambda: self.export(averaged))
        total, model_hash = len(blob) + len(self.script), hashlib.sha256(blob).hexdigest()
        bits, coder = f"int{self.config.export.bits}", self.config.export.coder
        log.line(f"Serialized model {bits}+{coder}: {len(blob)} bytes")
        log.line(f"Code size: {len(self.script)} bytes")
        log.line(f"Total submission size {bits}+{coder}: {total} bytes")
        log.line(f"model_sha256:{model_hash}")

        pre_quant = self.scorer.plain(self.predictor(averaged))
        log.validation(at.step, at.seconds, pre_quant)
        log.final("final_pre_quant_exact", pre_quant)
        began = time.perf_counter()
        predictor = self.predictor(decode_model(blob, str(self.folder.model)))
        roundtrip = self.scorer.plain(predictor)
        log.final(f"final_{bits}_roundtrip_exact", roundtrip)
        untilted, final = self.scorer.final(predictor)
        eval_seconds = time.perf_counter() - began
        log.final(f"final_{bits}_sliding_window_no_tilt_exact", untilted)
        log.line(f"eval_time:{1000 * eval_seconds:.0f}ms")
        if eval_seconds > MAX_SECONDS:
            again = "--resume with cheaper eval settings scores it again"
            if not self.keeper.unsaved:
                fate = f"The checkpoint is kept: {again}."
            elif spare := self.keeper.spares.get(self.folder.checkpoint):
                fate = f"Once {spare} is moved into {self.folder.path}, {again}."
            else:
                fate = "There is no checkpoint to score again."
            log.line(f"warning: scoring took over {MAX_SECONDS} s. {fate}")
        log.final(f"final_{bits}_sliding_window_exact", final)
        log.metrics(step=at.step, final_val_bpb=final.bpb, bytes_total=total, lossless=log.lossless)
        return RunResult(
            seed=self.config.train.seed,
            steps=at.step,
            train_seconds=round(at.seconds, 3),
            eval_seconds=round(eval_seconds, 3),
            val_loss=final.loss,
            val_bpb=final.bpb,
            no_tilt_val_bpb=untilted.bpb,
            pre_quant_val_bpb=pre_quant.bpb,
            roundtrip_val_bpb=roundtrip.bpb,
            val_tokens=final.tokens,
            val_bytes=final.bytes,
            lossless=data.lossless,
            normalization=data.normalization,
            bytes_model=len(blob),
            bytes_code=len(self.script),
            bytes_total=total,
            parameters=self.plan.parameters,
            hardware=world.on_first(self.all_hardware),
            ranks=world.size,
            compiled=self.compiled,
            data=data.source,
            official_validation=data.official,
            val_text_id=data.val_text_id,
            data_fingerprint=data.fingerprint,
            model_sha256=model_hash,
            code_sha256=hashlib.sha256(self.script).hexdigest(),
            code_versions=world.on_first(lambda: max(1, len(self.folder.logged("sources_sha256")))),
        )

    def all_hardware(self) -> str:
        """Of every part of a resumed run."""
        log = self.log.whole(self.folder.log).decode(errors="replace")
        return "; ".join(logged_values(log, "hardware"))

    def finish(self, result: RunResult) -> None:
        text = result.to_json()
        try:
            self.keeper.finish(text.encode(), keep_checkpoint=result.eval_seconds > MAX_SECONDS)
        except (BeseError, OSError) as error:
            raise self.failure(error) from error
        self.keeper.bring_home()
