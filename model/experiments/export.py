"""`bese-lm export`: finished runs, exported and scored again with other settings."""

import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from bese.errors import BeseError
from bese.files import draft_folder, move_folder, real_path, tidy_on_signals, write_atomic
from model.config import Config
from model.eval.score import Score, Scorer
from model.experiments.origin import OTHER_CODE, OTHER_GRID, departures, is_our_code
from model.experiments.runs import find_recipes, find_run_folders, folders_in, read_finished
from model.experiments.tables import save_sweep, seed_table
from model.kernels.autotune import Selection
from model.kernels.choose import choose_kernels
from model.quant.budget import plan_size
from model.quant.modelfile import MODEL_FORMAT, TrainingText, decode_model
from model.settings import Settings, apply_settings, flatten_config, format_config, with_implied
from model.train.checkpoint import CheckpointManager, Trained, read_checkpoint
from model.train.folder import RunFolder, Start
from model.train.loader import ShardLoader, TokenRing
from model.train.log import Monitor, quoted, statements
from model.train.measuring import MEASURING_SHARE, CalibrationPlan
from model.train.own_text import shards_of
from model.train.run import export, log_export, result_of, score
from model.train.schedule import Clock
from model.train.script import (
    binding,
    build_script,
    is_compact,
    readable_script,
    script_forms,
    script_with,
    sources_digest,
)
from model.train.setup import Job, Setup, configure_torch, require_coder, verify_shards
from model.train.start import open_run_data
from model.world import World, enough_memory

# All of a log up to the end of its training.
TRAINING_LINES = re.compile(r"(?ms).*^finished steps:[^\n]*\n(?:warning: the machine[^\n]*\n)?")


def export_runs(
    source: Path,
    out: Path,
    settings: Settings,
    data: Path | None,
    world: World,
    monitors: Sequence[Monitor],
) -> list[str]:
    """A run, a sweep or a grid. `out` gets the same layout. Runs that it has are skipped.

    Returns each sweep's table.
    """
    with tidy_on_signals(), TemporaryDirectory(ignore_cleanup_errors=True) as scratch:

        def plan() -> list[ExportPlan]:
            runs = exportable_runs(source)
            places = [out / run.path.relative_to(source) for run in runs]
            if runs[0].path != source:
                require_no_others(source, out, places)
            return [
                ExportPlan(run, place, settings, data, Path(scratch))
                for run, place in zip(runs, places, strict=True)
            ]

        planned = world.on_all(plan)
        for each in planned:
            if not each.done:
                export_again(each, world, monitors)
            for monitor in monitors if world.rank == 0 else []:
                monitor.line(f"{each.out.path}: {'finished, skipped' if each.done else 'written'}")
    made = [each.out for each in planned]

    sweeps = dict.fromkeys(run.path.parent for run in made if run.path != out)
    return world.on_first(lambda: [table for sweep in sweeps for table in tabulate(sweep)])


def exportable_runs(source: Path) -> list[RunFolder]:
    """A point of a grid that has no result at all, as when it diverged, is passed over."""
    runs = find_run_folders(source)
    scored = {run.path.parent for run in runs if run.result.exists()}
    return [run for run in runs if run.path.parent in scored] or runs


def require_no_others(source: Path, out: Path, places: list[Path]) -> None:
    """For several runs: `out` holds no others."""
    if real_path(out).is_relative_to(real_path(source)):
        raise BeseError(f"--out {out} is in {source}. Choose a folder outside it.")
    for other in [out, *folders_in(out)]:
        if RunFolder(other).config.exists() and other not in places:
            raise BeseError(f"{other} already holds another run. Choose another --out.")


def tabulate(sweep: Path) -> list[str]:
    """A mean over different recipes would say nothing."""
    recipe, *others = find_recipes(sweep)
    if others or not all(run.is_finished() for run in recipe.runs):
        return []
    runs = [*map(read_finished, recipe.runs)]
    save_sweep(sweep, runs)
    return [seed_table(runs)]


def require_after_training(settings: Settings) -> None:
    for key in settings:
        if not key.startswith(("export.", "eval.", "train.micro_batch_tokens")):
            raise BeseError(
                f"--set {key}: `export` does not train, so only export and eval settings can "
                "change. Use `train` or `sweep` for that one."
            )


class ExportPlan:
    """What is to be redone for one run. All that can be refused early is, when this is made."""

    def __init__(
        self, source: RunFolder, out: Path, settings: Settings, data: Path | None, scratch: Path
    ) -> None:
        self.source, self.out = source, RunFolder(out)
        self.intact = source.is_finished()
        if not (source.result.exists() and source.has_weights()):
            read_finished(source)
        self.before, saved = source.saved_result(), source.saved_config()
        settings = with_implied(settings, flatten_config(saved))
        asked = self.located(saved, settings, data)
        self.config, self.data = open_run_data(asked, Path(mkdtemp(dir=scratch)))
        source.require_data(self.before.data_fingerprint, self.data.fingerprint)
        require_coder(self.config.export.used_coder)
        old, new = flatten_config(saved), flatten_config(self.config)
        self.changes = {key: (old[key], new[key]) for key in settings if old[key] != new[key]}
        rounds_otherwise = [key for key in self.changes if key.startswith("export.")]
        if rounds_otherwise and not source.has_weights():
            raise BeseError(
                f"--set {rounds_otherwise[0]}: {source.path} has no {source.weights.name}, so it "
                "can be scored again, but not rounded again. Change only eval settings."
            )
        self.script, self.readable = self.choose_script(bool(rounds_otherwise))
        self.budget = self.config.export.model_budget(len(self.script))
        same_code = sources_digest(self.script) == sources_digest(source.saved_script())
        self.keeps_codes = not source.has_weights() or (
            self.intact and same_code and not rounds_otherwise
        )
        old_budget = saved.export.model_budget(self.before.bytes_code)
        self.size = plan_size(saved, self.data.tokenizer, old_budget)  # as training had it
        self.log = source.log.read_text(encoding="utf-8", errors="replace")
        moved = bool(rounds_otherwise) and self.has_other_grid(saved)
        self.moves_grid = moved or OTHER_GRID in self.log
        self.done = self.is_done()

    def has_other_grid(self, saved: Config) -> bool:
        """Whether a training with the new settings would have done its QAT otherwise."""
        step = plan_size(self.config, self.data.tokenizer, self.budget).step
        other = (step, self.config.export.levels) != (self.size.step, saved.export.levels)
        return other and saved.train.qat_below > saved.train.min_rate

    def located(self, saved: Config, settings: Settings, data: Path | None) -> Config:
        """With the shards that are named, or else those of the run."""
        demo = self.source.path / "data"  # the demo's text differs between Pythons
        if not data and (own := shards_of(self.source)) and not Path(own).is_dir():
            raise BeseError(
                f"{self.source.path} was trained on {saved.data.path}, which is not there. "
                "Name its shards with --data."
            )
        self.is_demo = not (data or saved.data.path)
        place = data or (demo if self.is_demo and demo.is_dir() else own)
        known = saved.data.tokenizer if Path(saved.data.tokenizer).is_file() else ""
        where = {"data.path": str(place), "data.tokenizer": os.getenv("TOKENIZER_PATH") or known}
        return apply_settings(saved, settings | where)

    def choose_script(self, rounds_otherwise: bool) -> tuple[bytes, bytes]:
        """A model file that is not rounded again may fit only beside the script that it had."""
        only_scored = self.intact and not (rounds_otherwise or self.source.weights.exists())
        if only_scored and is_our_code(own := self.source.saved_source()):
            new = {key: value for key, (_, value) in self.changes.items()}
            if script := script_with(self.source.saved_script(), new):
                return script, (is_compact(script) and script_with(own, new)) or b""
        return script_forms(readable_script(self.config, self.data.tokenizer), self.config)

    def is_done(self) -> bool:
        """Whether --out holds this very export. Anything else in it is refused."""
        out, before = self.out, self.before
        if not out.path.exists() or (out.path.is_dir() and not any(out.path.iterdir())):
            return False
        if real_path(out.path) != real_path(self.source.path) and out.is_finished():
            there, asked = out.saved_result(), binding(flatten_config(self.config))
            same_run = there.pre_quant_val_bpb == before.pre_quant_val_bpb
            same_code = there.code_sha256 == hashlib.sha256(self.script).hexdigest()
            if same_run and same_code and binding(flatten_config(out.saved_config())) == asked:
                return True
        raise BeseError(f"{out.path} already holds something else. Choose another --out.")


def export_again(plan: ExportPlan, world: World, monitors: Sequence[Monitor]) -> None:
    """All ranks must take part. The new run is made in a draft, and appears whole or not at all."""
    before, place = plan.before, real_path(plan.out.path)
    trained, starts = world.on_first(lambda: (read_trained(plan), plan.source.saved_starts()))
    with ExitStack() as held:
        drafting = draft_folder(place.parent, f".{place.name}.")
        draft = RunFolder(world.on_first(lambda: held.enter_context(drafting)))
        setup = set_up_export(plan, draft, world, monitors)
        held.callback(setup.log.close)
        world.on_first(lambda: copy_training(plan, setup, trained.steps))
        # More hardware has a part in the run. The code that trained it stays the same.
        here = [replace(start, hardware=setup.hardware) for start in starts[-1:]]
        if not (trained.is_calibrated(plan.config.export.method) or plan.keeps_codes):
            trained, starts = calibrate(setup, trained), starts + here

        kept = world.on_first(lambda: with_old_codes(plan, setup))
        log_changes(plan, setup, "scoring" if kept else "export and scoring")
        blob = kept or world.on_first(
            lambda: export(setup, trained, CheckpointManager(draft, setup.log))
        )
        log_export(setup, blob)
        nats = before.pre_quant_val_bpb * math.log(2) * before.val_bytes
        pre_quant = Score(nats, before.val_tokens, before.val_bytes)
        scores = score(setup, trained, blob, pre_quant, "Export it with cheaper eval settings.")
        result = replace(
            result_of(setup, trained, starts + here, blob, scores),
            pre_quant_val_bpb=before.pre_quant_val_bpb,
            ranks=before.ranks,
            code_versions=before.code_versions,
        )
        world.on_first(lambda: finish(plan, setup, trained, starts, result.to_json()))


def read_trained(plan: ExportPlan) -> Trained:
    source, config = plan.source, plan.config
    if plan.intact:  # whose probe shows whether this code has the network that was trained
        model = decode_model(source.model.read_bytes(), str(source.model))
    if not source.has_weights():
        model = replace(model, scoring=config.eval, text=TrainingText.of(plan.data))
        return Trained(model, {}, plan.before.steps, plan.before.train_seconds)
    # A run that was slow to score may have only a checkpoint.
    path = source.weights if source.weights.exists() else source.checkpoint
    saved = read_checkpoint(path, config, plan.data)
    if saved.position.progress < 1:
        raise BeseError(f"{path} is not of the run's last step. Delete it.")
    return Trained.of(saved, config, plan.data)


def set_up_export(
    plan: ExportPlan, draft: RunFolder, world: World, monitors: Sequence[Monitor]
) -> Setup:
    """With no autotuning, since nothing is trained."""
    config = plan.config
    configure_torch(config.train.threads, world)
    return Setup(
        **vars(Job.of(config, plan.data, plan.script, plan.readable, draft, world, monitors)),
        scorer=Scorer.of(plan.data, world, config.train.compile),
        budget=plan.budget,
        size=plan.size,
        selection=Selection(choose_kernels(world.device, config.model.head_width), "", []),
        compiled=plan.before.compiled,
        hardware=world.hardware(),
    )


def copy_training(plan: ExportPlan, setup: Setup, steps: int) -> None:
    """The new run's log and metrics begin with those of the training."""
    source, draft = plan.source, setup.folder
    lines = TRAINING_LINES.match(plan.log)
    if not lines:
        raise BeseError(f"{source.log} does not show the end of training. Use an intact copy.")
    rows = [row for row in source.saved_metrics() if row["step"] < steps or "train_loss" in row]
    config = apply_settings(plan.config, {"data.path": ""} if plan.is_demo else {})
    write_atomic(draft.log, lines[0])
    write_atomic(draft.metrics, "".join(json.dumps(row) + "\n" for row in rows))
    write_atomic(draft.config, format_config(config))
    write_atomic(draft.script, plan.script)
    draft.keep_readable(plan.readable)
    if plan.is_demo:
        shutil.copytree(plan.data.val[0].path.parent, draft.path / "data")
    setup.log.start()


def calibrate(setup: Setup, trained: Trained) -> Trained:
    """Calibrating reads training text, so if it is done only now, the clock runs on."""
    config, world, log = setup.config, setup.world, setup.log
    world.on_all(lambda: verify_shards(setup.data, world))
    loader = ShardLoader(TokenRing(setup.data.train), config, world)
    rows = CalibrationPlan(config, setup.predictor(trained.model).network, loader, world)
    cap, recurrent = config.train.max_seconds, trained.model.recurrent
    with enough_memory("train.micro_batch_tokens"):
        allowed = rows.time_needed(recurrent, MEASURING_SHARE * cap)
        clock = Clock(world, cap and 3 * allowed, 0, 0, 0)
        calibration = rows.run(trained.steps, recurrent, clock)
    seconds = trained.seconds + clock.read()[0]
    log.line(f"calibration_tokens:{calibration['tokens']:.0f} hardware:{setup.hardware}")
    log.line(f"finished steps:{trained.steps} train_time:{1000 * seconds:.0f}ms")
    if 0 < cap < seconds:
        log.line("warning: with its calibration, the training is over its time cap")
    return replace(trained, calibration=calibration, seconds=seconds)


def with_old_codes(plan: ExportPlan, setup: Setup) -> bytes | None:
    """The model file with only its eval settings changed, if that will do."""
    if not plan.keeps_codes:
        return None
    blob = plan.source.model.read_bytes()
    changes = plan.changes.items()
    if new := {k.removeprefix("eval."): v for k, (_, v) in changes if k.startswith("eval.")}:
        meta = MODEL_FORMAT.unpack(blob, str(plan.source.model)).meta
        blob = MODEL_FORMAT.with_meta(blob, meta | {"eval": meta["eval"] | new})
    if (excess := len(blob) - plan.budget) > 0:
        over = f"the new settings take the model file {excess:,} byte(s) over its cap"
        setup.log.line(f"warning: {over}" + ", so it is rounded again" * plan.source.has_weights())
        if plan.source.has_weights():
            return None
    if (total := len(blob) + len(plan.script)) > plan.config.export.max_bytes:
        raise BeseError(
            f"{plan.source.model} and the script would take {total:,} bytes, over "
            f"export.max_bytes, and there is no {plan.source.weights.name} to round again. "
            "Score it with `bese-lm eval`."
        )
    write_atomic(setup.folder.model, blob)
    return blob


def log_changes(plan: ExportPlan, setup: Setup, what: str) -> None:
    log = setup.log
    log.line(f"redone: {what}, from {quoted(str(plan.source.path))}, with no training")
    for key, (old, new) in plan.changes.items():
        log.line(f"redone with {key} = {json.dumps(new)}, which was {json.dumps(old)}")
    kernels = setup.selection.kernels
    names = kernels.attention.__name__, kernels.segment_attention.attend.__name__
    log.line(f"redone by {' and '.join(names)}, on hardware:{setup.hardware}")
    if plan.script != build_script(plan.config, plan.data.tokenizer):
        log.line("redone by the code of the installed bese, not by the run's older script")
    if OTHER_CODE in departures(plan.script, plan.log):
        log.line(f"warning: {OTHER_CODE}")
    if plan.moves_grid:
        log.line(f"warning: {OTHER_GRID}")
    for line in [] if setup.world.rank else statements(plan.config, plan.data):
        log.line(line)
    log.line(f"code_sha256:{hashlib.sha256(plan.script).hexdigest()}")


def finish(
    plan: ExportPlan, setup: Setup, trained: Trained, starts: list[Start], result: str
) -> None:
    draft = setup.folder
    for error in setup.log.flush().values():
        raise error
    if plan.source.has_weights():
        write_atomic(draft.weights, trained.encode(plan.data.fingerprint))
    draft.save_starts(starts)
    write_atomic(draft.result, result)
    move_folder(draft.path, real_path(plan.out.path))
