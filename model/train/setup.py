"""What the stages of a run share. It is settled, and logged, before the clock starts."""

import json
import platform
from dataclasses import dataclass, field

import torch

from bese.data.dataset import Dataset
from bese.data.tally import has_official_counts
from model.config import Config
from model.evaluate.predictor import Predictor
from model.evaluate.score import Scorer
from model.export.budget import COARSEST_STEP, SizePlan, plan_size
from model.export.modelfile import TrainedModel
from model.nn.compiler import compiler_problem
from model.nn.gpt import GPT
from model.nn.probe import try_network
from model.train.entrants import Selection, select_kernels
from model.train.keeper import Keeper
from model.train.runlog import RunLog
from model.train.startup import configure_torch, matrix_rate, require_coder, require_memory
from model.train.statements import statements
from model.world import World, enough_memory


@dataclass(frozen=True)
class Setup:
    config: Config
    data: Dataset
    script: bytes  # the submission's train_gpt.py, whose bytes count against the cap
    world: World
    log: RunLog
    keeper: Keeper
    scorer: Scorer
    budget: int  # bytes for the model file
    plan: SizePlan
    selection: Selection
    compiled: bool
    hardware: str
    readable: bytes = b""  # what a compact script was made from
    start: dict[str, torch.Tensor] = field(default_factory=dict)  # of `train.init_from`

    def predictor(self, model: TrainedModel) -> Predictor:
        return Predictor(model, self.world.device, self.selection.for_scoring)


def set_up(config: Config, data: Dataset, script: bytes, world: World, log: RunLog) -> Setup:
    configure_torch(config.train.threads, world)
    scorer = Scorer.of(data, world, config.train.compile)
    budget = config.export.model_budget(len(script))
    plan = plan_size(config, data.tokenizer, budget)
    require_memory(plan.parameters, world)
    world.on_all(lambda: require_coder(config.export.used_coder))
    world.on_first(lambda: try_network(GPT, config.model))
    problem = compiler_problem(world.device) if config.train.compile else None
    compiled = config.train.compile and not problem
    with enough_memory("train.micro_batch_tokens"):
        selection = select_kernels(config, world, compiled)
    dtype, hardware, say = selection.kernels.dtype, world.hardware(), log.line
    say(f"seed:{config.train.seed} world_size:{world.size} hardware:{hardware}")
    say(f"max_wallclock_seconds:{config.train.max_seconds:g}")
    say(f"python:{platform.python_version()} torch:{torch.__version__}")
    say(f"dtype:{str(dtype).removeprefix('torch.')} attention:{selection.attention}")
    for line in selection.report:
        say(line)
    log.matrix_rate = matrix_rate(world, dtype)
    say(f"matrix_rate:{log.matrix_rate / 1e12:.3f}TFLOP/s")
    say(f"data:{json.dumps(data.source)} normalization:{data.normalization}")
    say(f"tokenizer:{data.kind} vocab_size:{data.vocab_size} lossless:{data.lossless}")
    say(f"train_tokens:{sum(shard.count for shard in data.train)}")
    say(f"val_tokens:{len(scorer.stream) - 1} val_bytes:{data.val_bytes}")
    say(f"official_validation:{data.official}")
    if data.official:
        say("note: the first 200 validation documents match; the rest, only by counts and variety")
    elif has_official_counts(data.val_documents, data.val_bytes):
        say("warning: validation has the official counts, but has not passed as the official text")
    for line in [] if world.rank else statements(config, data):
        say(line)
    say(f"model_params:{plan.parameters} planned_bits_per_weight:{plan.bits:.2f}")
    if plan.step == COARSEST_STEP:
        say(f"warning: this model may not fit in {budget:,} bytes, and then cannot export")
    if problem:
        say(f"warning: no working C++ compiler, so the run is uncompiled ({problem})")
    say(f"compiled:{compiled}")
    settled = scorer, budget, plan, selection, compiled, hardware
    return Setup(config, data, script, world, log, Keeper(log.folder, log), *settled)
