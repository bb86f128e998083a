"""All that is checked, chosen and logged before a run's clock starts."""

import ctypes
import json
import platform
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from bese.data.dataset import Dataset, open_shards
from bese.data.official import has_official_counts
from bese.errors import BeseError
from model.config import PRECISIONS, Config
from model.eval.predictor import Predictor
from model.eval.score import Scorer
from model.kernels.autotune import Selection, select_kernels
from model.kernels.choose import DTYPES, fastest_precision, matrix_rate, product_rate
from model.kernels.compiler import compiler_problem
from model.nn import build_network
from model.nn.ngram import NgramTable
from model.nn.ops import MASKED_SEGMENTS
from model.nn.proof import prove_network
from model.quant.archive import entropy_coders
from model.quant.budget import COARSEST_STEP, SizePlan, plan_size, require_room
from model.quant.modelfile import TrainedModel
from model.settings import apply_settings, note_once
from model.train.folder import RunFolder
from model.train.loader import BatchShare, TokenRing
from model.train.log import Monitor, RunLog, quoted, statements
from model.train.measuring import count_ngrams
from model.train.script import sources_digest
from model.train.sizing import cores_of, fit_to_memory, outlook, step_rate
from model.world import World, enough_memory


@dataclass(frozen=True)
class Job:
    """A run, as it is asked for."""

    config: Config
    data: Dataset
    script: bytes  # the submission's train_gpt.py, whose bytes count against the cap
    readable: bytes  # what that was made from, if it is compact
    folder: RunFolder
    world: World
    log: RunLog
    # Shipped configs by name, the largest first, to suggest if this one is far too large.
    alternatives: dict[str, Config] = field(default_factory=dict, kw_only=True)

    @staticmethod
    def of(
        config: Config,
        data: Dataset,
        script: bytes,
        readable: bytes,
        folder: RunFolder,
        world: World,
        monitors: Sequence[Monitor],
    ) -> "Job":
        log = RunLog(config, folder, [] if world.rank else monitors, data.lossless)
        return Job(config, data, script, readable, folder, world, log)


@dataclass(frozen=True)
class Setup(Job):
    """The job, with all that has been chosen for this machine."""

    scorer: Scorer  # of the validation text
    budget: int  # bytes for the model file
    size: SizePlan
    selection: Selection
    compiled: bool
    hardware: str
    precision: str = ""
    compiler_problem: str | None = None
    micro_batch_tokens: int = 0  # the config's, or as many as the memory allows
    step_rate: float = 0.0  # FLOP a second that steps are expected to reach

    def predictor(self, model: TrainedModel) -> Predictor:
        return Predictor(model, self.world.device, self.selection.for_scoring)


def open_training_data(config: Config, folder: Path) -> tuple[Config, Dataset]:
    """The data, and the config with the data's vocabulary size and BOS filled in."""
    tokenizer = config.data.tokenizer
    data = open_shards(folder, Path(tokenizer) if tokenizer else None)
    if config.data.kind not in ("", data.kind):
        raise BeseError(
            f"data.kind is {config.data.kind!r}, but {folder} holds shards of a {data.kind!r} "
            "tokenizer. Prepare them with the config's tokenizer, or choose another config."
        )
    config.model.require(
        config.model.vocab_size in (0, data.vocab_size),
        "vocab_size",
        f"{data.vocab_size} for the tokenizer of {folder}, or 0",
    )
    if config.model.bos_id != data.bos_id:
        note_once(f"model.bos_id is the tokenizer's {data.bos_id}, not {config.model.bos_id}.")
    model = replace(config.model, vocab_size=data.vocab_size, bos_id=data.bos_id)
    return replace(config, model=model), data


def admit(job: Job, resume: bool) -> bool:
    """Refuses a folder of another run, and ranks that disagree. True if this run is finished."""
    data, world = job.data, job.world
    # Each node has its own copy of the shards and the code.
    leads_a_node = world.size > world.local_size and not world.local_rank
    tokens = world.on_all(lambda: data.sha256() if leads_a_node else "")
    code = sources_digest(job.script)
    for what, mark in ("shards", data.fingerprint), ("shards", tokens), ("code", code):
        found = world.gather(mark)
        for rank, other in enumerate(found):
            if other and other != found[0]:
                raise BeseError(f"rank {rank} has other {what} than rank 0. Copy rank 0's to it.")
    return world.on_first(lambda: job.folder.admit(job.config, data.fingerprint, resume))


def set_up(job: Job, earlier_precision: str = "") -> Setup:
    """All ranks must call it. A resumed run gives the precision of its steps so far."""
    config, data, world = job.config, job.data, job.world
    configure_torch(config.train.threads, world)

    # What would fail after the training is refused now.
    precision = choose_precision(config, world, earlier_precision)
    dtype = DTYPES[precision]
    split = fit_to_memory(config, world, dtype, config.train.compile, dtype != torch.bfloat16)
    world.on_all(lambda: verify_shards(data, world))
    scorer = Scorer.of(data, world, config.train.compile)
    budget = config.export.model_budget(len(job.script))
    size = plan_size(config, data.tokenizer, budget)
    world.on_all(lambda: require_coder(config.export.used_coder))
    world.on_first(lambda: require_room(config, data.tokenizer, budget, lambda: some_ngrams(job)))
    world.on_first(lambda: prove_network(build_network, config.model))

    problems = world.gather(compiler_problem(world.device) if config.train.compile else None)
    problem = next(filter(None, problems), None)
    compiled = config.train.compile and not problem
    with enough_memory("train.micro_batch_tokens"):
        selection = select_kernels(config, world, dtype, compiled, BatchShare(split, world).shape)
    # Now it is known whether the run is compiled, and whether its attention needs a mask.
    masked = selection.kernels.segment_attention is MASKED_SEGMENTS
    split = fit_to_memory(config, world, dtype, compiled, masked)
    job.log.matrix_rate, rate = matrix_rate(world), product_rate(world, selection.kernels)

    setup = Setup(
        **vars(job),
        scorer=scorer,
        budget=budget,
        size=size,
        selection=selection,
        compiled=compiled,
        hardware=world.hardware(),
        precision=precision,
        compiler_problem=problem,
        micro_batch_tokens=split.train.micro_batch_tokens,
        step_rate=step_rate(rate, cores_of(world), config.model.width, compiled),
    )
    if world.rank == 0:
        log_setup(setup)
    return setup


def log_setup(setup: Setup) -> None:
    config, data, size, say = setup.config, setup.data, setup.size, setup.log.line
    say(f"seed:{config.train.seed} world_size:{setup.world.size} hardware:{setup.hardware}")
    say(f"max_wallclock_seconds:{config.train.max_seconds:g}")
    say(f"python:{platform.python_version()} torch:{torch.__version__}")
    dtype = str(setup.selection.kernels.dtype).removeprefix("torch.")
    say(f"precision:{setup.precision} dtype:{dtype} attention:{setup.selection.attention}")
    if setup.precision == "bf16" != (fastest := fastest_precision(setup.world.device)):
        say(f"warning: this device lacks bf16, so steps are far faster in {fastest}")
    split = apply_settings(config, {"train.micro_batch_tokens": setup.micro_batch_tokens})
    share, window = BatchShare(split, setup.world), config.stepped.seq_len
    say(f"micro_batches:{len(share.cuts)} micro_batch_tokens:{share.shape[0] * window}")
    for line in outlook(config, setup.step_rate, setup.alternatives):
        say(line)
    for line in setup.selection.report:
        say(line)
    say(f"matrix_rate:{setup.log.matrix_rate / 1e12:.3f}TFLOP/s")
    say(f"data:{json.dumps(data.source)} normalization:{data.normalization}")
    say(f"tokenizer:{data.kind} vocab_size:{data.vocab_size} lossless:{data.lossless}")
    say(f"train_tokens:{sum(shard.count for shard in data.train)}")
    say(f"val_tokens:{len(setup.scorer.stream) - 1} val_bytes:{data.val_bytes}")
    say(f"official_validation:{data.official}")
    if data.official:
        say("note: the first 200 validation documents match; the rest, only by counts and variety")
    elif has_official_counts(data.val_documents, data.val_bytes):
        say("warning: validation has the official counts, but has not passed as the official text")
    for line in statements(config, data):
        say(line)
    say(f"model_params:{size.parameters} planned_bits_per_weight:{size.bits:.2f}")
    if size.step == COARSEST_STEP:
        say(f"warning: this model may not fit in {setup.budget:,} bytes, and then cannot export")
    if problem := setup.compiler_problem:
        say(f"warning: torch.compile fails, so the run is uncompiled: {quoted(problem)}")
    say(f"compiled:{setup.compiled}")


def verify_shards(data: Dataset, world: World) -> None:
    """Each node checks its own copy, shared out among its ranks."""
    with ThreadPoolExecutor(4) as pool:
        mine = data.train[world.local_rank :: world.local_size]
        list(pool.map(lambda shard: shard.verify(), mine))


def require_coder(coder: str) -> None:
    if coder == "ans":
        entropy_coders()  # which says what to install


def some_ngrams(job: Job) -> NgramTable:
    """Only for their size. The run counts its own, on the clock."""
    few = {"train.ngram_tokens": min(2**20, job.config.train.ngram_tokens)}
    ring, cpu = TokenRing(job.data.train), torch.device("cpu")
    return count_ngrams(ring, apply_settings(job.config, few), cpu, lambda: True)


def choose_precision(config: Config, world: World, earlier: str = "") -> str:
    """All ranks must call it."""
    fastest = max(world.gather(fastest_precision(world.device)), key=PRECISIONS.index)
    if world.on_gpu and earlier == "bf16" != fastest:  # this card has no attention kernel for it
        earlier = ""
    asked = config.train.precision
    return asked if asked != "auto" else earlier or fastest


def configure_torch(threads: int, world: World) -> None:
    if threads:
        torch.set_num_threads(threads)
    if world.on_gpu:
        return
    # Without it, compiled threads add up a table's gradient in no fixed order.
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if platform.libc_ver()[0] == "glibc":
        # It hands large blocks back to the system, so each step would fault them in anew.
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)
