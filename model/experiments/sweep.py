"""What `bese-lm sweep` is asked for: one recipe for several seeds, or a grid of such sweeps.

All that can be refused without training is refused here, so that a mistake does not wait for hours
of other runs. scheduler.py then gets the seeds finished.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from bese.errors import BeseError
from bese.files import provisional_folder
from model.config import MAX_SECONDS
from model.experiments.describe import estimate_run
from model.experiments.runs import find_run_folders, folders_in, runs_by_depth
from model.experiments.tracks import is_eight_h100s
from model.recipes import find_config
from model.settings import (
    Flags,
    apply_settings,
    default_settings,
    flatten_config,
    parse_assignments,
    parse_value,
)
from model.train.folder import RunFolder
from model.train.init_from import require_start
from model.train.launch import under_torchrun
from model.train.own_text import PLAN_NAME
from model.train.planning import (
    PLAN_TITLE,
    Planner,
    measure_budget,
    needs_plan,
)
from model.train.result import Cap, broken_caps
from model.train.script import OF_ONE_RUN, readable_script, script_with
from model.train.setup import require_coder
from model.train.start import asked_config, inherits, open_run_data, require_memory
from model.train.wish import Wish
from model.world import World

MOST_POINTS = 1000  # of a grid
LONGEST_NAME = 255  # of a folder


def parse_seeds(text: str) -> list[int]:
    try:
        seeds = [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        seeds = []
    if not seeds or len(set(seeds)) < len(seeds):
        raise BeseError(f"--seeds {text}: give different whole numbers, such as 1337,42,314.")
    return seeds


@contextmanager
def planned_config(
    out: Path,
    name: str | None,
    sets: list[str],
    varied: Sequence[str],
    wish: Wish,
    share: float,
    say: Callable[[str], None],
) -> Iterator[tuple[str | None, list[str]]]:
    """The values of --config and --set for all runs. A plan is made once, and kept in `out`.

    `share` is a run's ranks, over the runs that go at once.
    """
    asked, path, world = Flags(assignments=sets).settings(), out / PLAN_NAME, World()
    first_point = parse_assignments([choices[0] for choices in parse_axes(varied, sets)])
    by_rules = needs_plan(wish, name, asked | first_point)
    kept = path.is_file() and path.read_bytes().startswith(PLAN_TITLE.encode())

    def begun() -> bool:
        return any(runs_by_depth(out))

    if not (wish.text or by_rules) or (begun() and not (wish or kept)):
        yield name, sets
        return
    if by_rules and not kept and (begun() or path.exists()):
        raise BeseError(f"{out} holds runs or a {PLAN_NAME} of no plan. Choose another --out.")
    with ExitStack() as held, TemporaryDirectory() as scratch:
        if by_rules and not begun():
            held.enter_context(provisional_folder(out))
            held.callback(lambda: None if begun() else path.unlink(missing_ok=True))
        # Runs on GPUs each have their own. Those on a CPU share the threads that we have.
        share = max(1, share) if world.on_gpu else min(1, share)
        where, lines = Planner(
            wish=wish,
            name=name,
            asked=asked,
            budget=measure_budget(wish, asked, world, share),
            out=out,
            scratch=Path(scratch),
            held=held,
            begun=begun,
        ).settle(path)
        for line in lines:
            say(line)
        yield name or str(path), [*sets, *(f"{key}={value}" for key, value in where.items())]


class Sweep:
    """One recipe, with a run for each seed in `out`/seed<N>.

    `name` and `sets` are the values of --config and --set, and `label` names a point of a grid. If
    `stop_on_cap` is None, a broken cap stops the sweep only where its runs are meant for a record.
    """

    def __init__(
        self,
        out: Path,
        name: str | None,
        sets: Sequence[str],
        stop_on_cap: bool | None,
        label: str = "",
    ) -> None:
        if under_torchrun():
            raise BeseError(
                "a sweep starts torchrun itself. Run it directly, with --nproc-per-node."
            )
        self.out, self.sets, self.stop_on_cap, self.label = out, sets, stop_on_cap, label
        self.asked = Flags(assignments=[*sets]).settings()
        with TemporaryDirectory() as scratch:
            self.config, self.data = open_run_data(asked_config(name, self.asked), Path(scratch))
        self.config_file = None if inherits(name, self.asked) else find_config(name, self.asked)
        self.script = readable_script(self.config, self.data.tokenizer)  # the code of its runs
        self.released = False  # whether that is an earlier release's
        # Sweeps that agree in these differ only in how they score, and can share their training.
        settings = flatten_config(self.config)
        self.training = {key: settings[key] for key in settings if not key.startswith("eval.")}

    def folder(self, seed: int) -> RunFolder:
        return RunFolder(self.out / f"seed{seed}")

    def name(self, seed: int) -> str:
        return f"{self.label} seed {seed}".lstrip()

    def admit(self, seed: int) -> bool:
        """Refuses what the run would refuse at its start. True if it is finished."""
        config, folder = apply_settings(self.config, {"train.seed": seed}), self.folder(seed)
        finished = folder.admit(config, self.data.fingerprint, resume=True)
        if finished:
            folder.tidy()
        else:
            require_start(config, self.data, folder)
        return finished

    def adopt(self, script: bytes) -> None:
        """Goes on with a release's script. Settings that it lacks keep the meaning they had."""
        defaults, newer = default_settings(), {}
        for key, value in flatten_config(self.config).items():
            if key in OF_ONE_RUN:
                continue
            if changed := script_with(script, {key: value}):
                script = changed
            elif self.asked.pop(key, defaults[key]) == defaults[key]:
                newer[key] = defaults[key]
            else:
                raise BeseError(
                    f"an earlier release began this sweep, and its code has no {key}. Leave that "
                    "setting out, or choose another --out."
                )
        self.config, self.script, self.released = apply_settings(self.config, newer), script, True

    def require_caps(self, seed: int) -> None:
        """Stops the sweep, if it is to stop, at a finished run that breaks a cap."""
        result = self.folder(seed).saved_result()
        on_track = result.official_validation and is_eight_h100s(result.hardware)
        for_record = on_track and 0 < self.config.train.max_seconds <= MAX_SECONDS
        stops = for_record if self.stop_on_cap is None else self.stop_on_cap
        figures = result.train_seconds, result.eval_seconds, result.bytes_total
        if stops and (caps := broken_caps(*figures, self.config)):
            waiver = "give --no-stop-on-cap" if for_record else "leave out --stop-on-cap"
            raise BeseError(
                f"{self.name(seed)} breaks a cap: {'; '.join(map(str, caps))}. To go on, "
                f"{self.remedy(self.folder(seed), caps)}. Or {waiver}, and accept runs that break "
                "the rules."
            )

    def remedy(self, broken: RunFolder, caps: Sequence[Cap]) -> str:
        """The cheapest way to runs that keep the caps, and that `pack` takes as one recipe."""
        limits = {cap.name: cap.limit for cap in caps}
        changes = []
        # A run that passed its own time cap met a stall, and needs no other setting.
        shorter = "training" in limits and limits["training"] != self.config.train.max_seconds
        if shorter:
            changes.append(f"--set train.max_seconds={limits['training']:g}")
        if "size" in limits:
            changes.append(f"--set export.max_bytes={limits['size']:.0f}")
        if "scoring" in limits:
            changes.append("cheaper eval settings, such as a larger eval.stride or eval.ttt_chunk")

        def must_train_again(folder: RunFolder) -> bool:
            cannot_export = "size" in limits and folder.result.exists() and not folder.has_weights()
            return shorter or cannot_export or ("training" in limits and folder == broken)

        runs = find_run_folders(self.out)
        again = [run.path.name for run in runs if must_train_again(run)]
        move = f"move {', '.join(again)} out of {self.out}, to be trained again, and " * bool(again)
        added = f" with {' and '.join(changes)}" * bool(changes)
        if not changes or len(again) == len(runs):
            return f"{move}run the same command{added}"
        export = f"run `bese-lm export {self.out} --out NEW`{added}, which needs no training"
        return f"{move}{export}. Then run the same command with those settings and --out NEW"


def parse_axes(varied: Sequence[str], fixed: Sequence[str]) -> list[list[str]]:
    """For each --vary, its choices as `section.key=value`.

    A point's folder is named after them. So the axes are sorted and each value has one spelling,
    and the same grid is resumed however the flags are written.
    """
    axes: dict[str, list[str]] = {}
    for flag in varied:
        key, equals, texts = (part.strip() for part in flag.partition("="))
        if not equals:
            raise BeseError(f"--vary {flag}: write it as section.key=a,b.")
        values = [parse_value(key, text.strip(), "--vary") for text in texts.split(",")]
        if key == "train.seed":
            raise BeseError(f"--vary {flag}: give the seeds with --seeds.")
        if key in axes or len({*values}) < len(values):
            raise BeseError(f"--vary {flag}: give each setting once, with different values.")
        if key in parse_assignments(fixed):
            raise BeseError(f"--vary {key}: another flag fixes that setting. Leave one out.")
        axes[key] = [f"{key}={str(v).lower() if isinstance(v, bool) else v}" for v in values]
    return [axes[key] for key in sorted(axes)]


def plan_grid(
    out: Path, name: str | None, fixed: Sequence[str], varied: Sequence[str], stop_on_cap: bool
) -> list[Sweep]:
    """A sweep for each combination of the `varied` values, with the `fixed` settings."""
    axes = parse_axes(varied, fixed)
    for run in map(RunFolder, [out, *folders_in(out)]):
        if run.config.exists():
            raise BeseError(f"{run.path} holds a run of no grid. Choose another --out.")
    if (count := math.prod(map(len, axes))) > MOST_POINTS:
        raise BeseError(f"--vary gives {count:,} combinations. Give at most {MOST_POINTS:,}.")
    sweeps: list[Sweep] = []
    for point in product(*axes):
        label, folder = " ".join(point), ",".join(quote(each, safe="=+") for each in point)
        try:
            if len(folder) > LONGEST_NAME:
                raise BeseError("its folder's name would be too long. Vary fewer settings at once.")
            sweeps.append(Sweep(out / folder, name, [*fixed, *point], stop_on_cap, label))
            require_possible(sweeps[-1], sweeps[0])
        except BeseError as error:
            raise BeseError(f"--vary {label}: {error}") from error
    return sweeps


def require_possible(sweep: Sweep, first: Sweep) -> None:
    """The point can be ranked beside the first, and its model fits the memory and the size cap."""
    if sweep.data.val_text_id != first.data.val_text_id:
        raise BeseError(f"its validation text is not that of {first.label}. Use the same text.")
    figures = estimate_run(sweep.config, sweep.data.tokenizer)
    require_memory(sweep.config, World())
    require_coder(sweep.config.export.used_coder)
    if not figures["fits"]:
        raise BeseError(
            f"{figures['parameters']:,} parameters do not fit in the "
            f"{figures['bytes_for_model']:,} bytes that export.max_bytes and "
            "export.max_model_bytes leave. Raise them, or make the model smaller."
        )
