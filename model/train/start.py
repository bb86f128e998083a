"""From a command's flags to a run: its config, folder, data and submission script.

The packed script has its own, in standalone.py, so this may use all of bese.
"""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

import bese
from bese.data.dataset import Dataset, confirm_dataset
from bese.errors import BeseError
from model.config import Config, DataConfig
from model.nn import build_network
from model.nn.network import declarations
from model.quant.modelfile import read_model
from model.recipes import find_config, load_config, read_config
from model.settings import Settings, apply_settings, override
from model.train.closing import closing_lines
from model.train.demo import demo_files
from model.train.folder import RunFolder, choose_folder
from model.train.init_from import any_start, find_start, other_settings
from model.train.log import Monitor
from model.train.own_text import PLAN_NAME
from model.train.planning import (
    Planner,
    measure_budget,
    needs_plan,
)
from model.train.run import run
from model.train.script import readable_script, script_forms
from model.train.setup import Job, open_training_data
from model.train.wish import Wish
from model.world import World, join_world

FINE_TUNING_WINDOWS = 16  # in a batch, where the run that made a model is not known
BY_SIZE = ("frontier", "desk_best", "demo")
TRAINING_BYTES_PER_WEIGHT = 24  # weight, gradient, average and optimiser buffers


def train_run(
    name: str | None,
    settings: Settings,
    out: Path | None,
    resume: bool,
    monitors: Sequence[Monitor],
    wish: Wish = Wish(),  # noqa: B008 (it is frozen)
) -> RunFolder:
    """`name` is a shipped config or a file. Every rank of a torchrun must call it."""
    with opened_job(name, settings, out, resume, monitors, wish) as job:
        run(job, resume)
        if job.world.rank == 0:
            kept = job.folder.path / "data"  # the packed script cannot make the demo's shards
            if not job.config.data.path and not kept.exists():
                shutil.copytree(job.data.val[0].path.parent, kept)
            lines = [f"The model file and result.json are in {job.folder.path}"]
            if wish or needs_plan(wish, name, settings):
                lines += closing_lines(job.folder, job.data, wish)
            for line, monitor in product(lines, monitors):
                monitor.line(line)
    return job.folder


@contextmanager
def opened_job(
    name: str | None,
    settings: Settings,
    out: Path | None,
    resume: bool,
    monitors: Sequence[Monitor],
    wish: Wish,
    dry: bool = False,
) -> Iterator[Job]:
    """Planned, if that is asked for. A `dry` one keeps the plan's shards out of its folder."""
    with ExitStack() as stack:
        # Windows cannot delete shards while something, such as a traceback, has them mapped.
        scratch = Path(stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)))
        world, lines = stack.enter_context(join_world()), list[str]()

        def planned() -> tuple[str | None, Settings, Path, list[str]]:
            stem = Path(name).stem if name else "plan" if wish else "demo"
            seed = settings.get("train.seed", Config().train.seed)
            folder = RunFolder(choose_folder(out, stem, seed, resume))
            if not (kept := resume and folder.config.exists()):
                folder.admit(Config(), "", resume)  # which refuses another run's files
            where, told = Planner(
                wish=wish,
                name=name,
                asked=settings,
                budget=budget,
                out=scratch if dry and not kept else folder.path,
                scratch=scratch,
                held=stack,
                begun=folder.config.exists,
            ).settle(path := scratch / PLAN_NAME)
            return name if name or kept else str(path), settings | where, folder.path, told

        if wish.text or needs_plan(wish, name, settings):
            budget = measure_budget(wish, settings, world)
            name, settings, out, lines = world.on_first(planned)
        job = open_job(name, settings, out, resume, world, monitors, scratch)
        for line in lines:
            job.log.line(line)
        yield job


def open_job(
    name: str | None,
    settings: Settings,
    out: Path | None,
    resume: bool,
    world: World,
    monitors: Sequence[Monitor],
    scratch: Path,
) -> Job:
    asked, folder = world.on_first(lambda: resolve_run(name, settings, out, resume))
    config, data = world.on_all(lambda: open_run_data(asked, scratch))
    world.on_all(lambda: require_memory(config, world))
    script, readable = script_forms(readable_script(config, data.tokenizer), config)
    job = Job.of(config, data, script, readable, RunFolder(folder), world, monitors)
    return replace(job, alternatives={n: load_config(find_config(n, {}), {}) for n in BY_SIZE})


def require_memory(config: Config, world: World) -> None:
    """Refuses at once a network whose weights alone would fill the machine."""
    declared = declarations(build_network, config.model)
    parameters = sum(math.prod(weight.shape) for weight in declared.values())
    memory = world.gpu_memory() if world.on_gpu else psutil.virtual_memory().total
    if parameters * TRAINING_BYTES_PER_WEIGHT > memory:
        raise BeseError(
            f"{parameters:,} parameters cannot train in {memory / 2**30:.0f} GiB of memory. "
            "Lower model.width or model.layers."
        )


def resolve_run(
    name: str | None, settings: Settings, out: Path | None, resume: bool
) -> tuple[Config, Path]:
    """The config and the folder. A resumed run that names no config takes its folder's."""
    path = find_config(name, settings)
    seed = settings.get("train.seed")
    seed = load_config(path, {}).train.seed if seed is None else seed
    stem = "tuned" if inherits(name, settings) else path.stem
    folder = RunFolder(choose_folder(out, stem, seed, resume))
    if resume and name is None and folder.config.exists():
        return load_config(folder.config, settings), folder.path
    config = asked_config(name, settings | {"train.seed": seed})
    if name and config.train.init_from and not folder.has_weights():  # else it is the model's own
        require_same_network(config, settings)
    return config, folder.path


def inherits(name: str | None, settings: Settings) -> bool:
    return name is None and bool(settings.get("train.init_from"))


def asked_config(name: str | None, settings: Settings) -> Config:
    """Of a new run. With `train.init_from` and no name, it is that model's."""
    if inherits(name, settings):
        return override(inherited(Path(settings["train.init_from"])), settings)
    return load_config(find_config(name, settings), settings)


def require_same_network(config: Config, settings: Settings) -> None:
    """A setting that makes the start score otherwise must be asked for by name."""
    path, _ = find_start(config.train.init_from, config.train.seed)
    for key, change in other_settings(read_model(path).config, config.model).items():
        if key not in settings:
            raise BeseError(
                f"--init-from {config.train.init_from}: {change}, so the run would not start as it "
                f"scores. Leave out --config to take its settings, or confirm with --set {key}."
            )


def inherited(named: Path) -> Settings:
    """The config of the run that made this model. A model file alone has only part of one."""
    path, run = any_start(named)
    if run:
        return read_config(run.config) | {"model.vocab_size": 0}
    model = read_model(path)
    sections = model.config, model.scoring
    own = {f"{part.title}.{name}": value for part in sections for name, value in vars(part).items()}
    batch = FINE_TUNING_WINDOWS * model.config.seq_len
    return own | {"model.vocab_size": 0, "train.batch_tokens": batch, "data.stand_in": str(path)}


def foresee_data(config: Config) -> tuple[Config, bytes]:
    """The config with its vocabulary filled in, and the tokenizer. No shards are made."""
    if config.data.path:
        config, data = open_training_data(config, Path(config.data.path))
        return config, data.tokenizer
    tokenizer = bese.load(config.data.tokenizer or config.data.stand_in)
    size = config.model.vocab_size or tokenizer.vocab_size
    filled = {"model.vocab_size": size, "model.bos_id": tokenizer.bos_id}
    return apply_settings(config, filled), tokenizer.to_bytes()


def open_run_data(config: Config, scratch: Path) -> tuple[Config, Dataset]:
    named = config.data.path
    folder = Path(named) if named else prepare_demo(config.data, scratch)
    config, data = open_training_data(config, folder)
    return config, confirm_dataset(data)


def prepare_demo(config: DataConfig, scratch: Path) -> Path:
    """Write the demo's shards under `scratch`, and return their folder."""
    from bese.data.prepare import prepare

    files = demo_files(scratch)
    prepare(bese.load(config.tokenizer or config.stand_in), files[:1], files[1:], scratch / "data")
    return scratch / "data"
