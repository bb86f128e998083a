"""Starting from another run's model: `train.init_from`."""

from dataclasses import asdict, replace
from pathlib import Path

from bese.data.dataset import Dataset
from bese.errors import BeseError
from model.config import Config, ModelConfig
from model.nn import build_network
from model.nn.network import declarations
from model.nn.weights import misfit
from model.quant.modelfile import TrainedModel, read_model
from model.train.checkpoint import decode_checkpoint
from model.train.folder import RunFolder
from model.train.optimizers import named_after


def find_start(init_from: str, seed: int) -> tuple[Path, RunFolder]:
    """Of a run, a model file, or a sweep that has this seed: the model file, and the run if any."""
    named = Path(init_from)
    named = named.parent if named == RunFolder(named.parent).weights else named
    of_seed = named / f"seed{seed}"
    folder = RunFolder(of_seed if of_seed.is_dir() else named)
    if not (named.is_file() or folder.is_finished()):
        raise BeseError(
            f"--init-from {named}: that is no finished run, no model file, and no sweep that has "
            f"finished seed {seed}. Name one of those."
        )
    return named if named.is_file() else folder.model, folder


def any_start(named: Path) -> tuple[Path, RunFolder | None]:
    """The same for any seed, as a sweep's runs have one config. The run must have its config."""
    path, _ = find_start(str(min(named.glob("seed*/"), default=named)), Config().train.seed)
    run = RunFolder(path.parent)
    return path, run if path == run.model and run.config.is_file() else None


def other_settings(theirs: ModelConfig, ours: ModelConfig) -> dict[str, str]:
    """Those that make the same weights score otherwise, each with words that say so."""
    own, beside = asdict(ours), ("vocab_size", "bos_id", "q_gain")  # the last is a start value
    return {
        f"model.{name}": f"its model.{name} is {value!r}, not {own[name]!r}"
        for name, value in asdict(theirs).items()
        if value != own[name] and name not in beside
    }


def read_start(config: Config, data: Dataset) -> TrainedModel:
    named = config.train.init_from
    path, folder = find_start(named, config.train.seed)
    model = read_model(path)
    if model.tokenizer != data.tokenizer:
        raise BeseError(
            f"--init-from {named}: it has another tokenizer than the shards. Make them with "
            f"`bese prepare --tokenizer {path}`."
        )
    if folder.weights.is_file():  # these are not rounded
        kept = decode_checkpoint(folder.weights.read_bytes(), str(folder.weights))
        model = replace(model, weights=named_after("average", kept.state))
    if sign := misfit(model.weights, declarations(build_network, config.model)):
        raise BeseError(
            f"--init-from {named}: its network has another shape: {sign}. Give this run the same "
            "model settings."
        )
    return model


def require_start(config: Config, data: Dataset, folder: RunFolder) -> TrainedModel | None:
    """A run that has weights of its own no longer needs those that it started from."""
    needed = config.train.init_from and not folder.has_weights()
    return read_start(config, data) if needed else None
