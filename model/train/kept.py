"""What training hands on, and how a finished run keeps it for other exports and other runs."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from bese.data.dataset import Dataset
from bese.errors import BeseError
from model.config import Config
from model.export.gptq import Calibration
from model.export.modelfile import TrainedModel, read_model
from model.export.rounding import Rounding, prepare_rounding
from model.nn.gpt import GPT
from model.nn.network import declarations
from model.train.checkpoint import Checkpoint, decode_checkpoint
from model.train.folder import RunFolder, Start
from model.train.optimizers import named_after
from model.train.schedule import Position


@dataclass(frozen=True)
class Trained:
    model: TrainedModel  # averaged, and not yet rounded
    calibration: Calibration  # empty unless export needs it
    steps: int
    seconds: float
    starts: list[Start]

    def rounding(self, method: str) -> Rounding:
        return prepare_rounding(method, self.model.weights, self.model.declared, self.calibration)

    def is_calibrated(self, method: str) -> bool:
        needed = {"gptq": "tokens", "trellis": ".gradients"}.get(method)
        return needed is None or any(name.endswith(needed) for name in self.calibration)

    def encode(self, data_fingerprint: str) -> bytes:
        """weights.bin: the last checkpoint, without what only further steps would need."""
        at = Position(self.steps, 1.0, self.seconds, recurrent=self.model.recurrent)
        state = {f"average.{name}": weight for name, weight in self.model.weights.items()}
        state["probe"] = self.model.probe()
        return Checkpoint(at, data_fingerprint, state, self.model.ngrams, self.calibration).encode()


def misfit(weights: dict[str, Tensor], config: Config) -> str:
    """How `weights` are not those of this config's network; empty if they are."""
    declared = declarations(GPT, config.model)
    for name in sorted(weights.keys() ^ declared.keys()):
        return f"it {'has' if name in weights else 'lacks'} a weight {name}"
    for name, weight in declared.items():
        if weights[name].shape != weight.shape:
            return f"its {name} has the shape {(*weights[name].shape,)}, not {(*weight.shape,)}"
    return ""


def read_kept(folder: RunFolder, config: Config, data: Dataset) -> Trained:
    """Of a run whose training has ended. One that was slow to score may have only a checkpoint."""
    path = folder.weights if folder.weights.exists() else folder.checkpoint
    kept = decode_checkpoint(path.read_bytes(), str(path))
    if kept.position.progress < 1:
        raise BeseError(f"{path} is not of the run's last step. Delete it.")
    folder.require_data(kept.data_fingerprint, data.fingerprint)
    weights, at = named_after("average", kept.state), kept.position
    parts = at.recurrent, weights, kept.ngrams, data.tokenizer
    model, probe = TrainedModel(config.model, config.eval, *parts), kept.state.get("probe")
    sign = misfit(weights, config)
    if sign or not (probe is None or model.gives(probe.numpy())):
        sign = sign or "the same weights give other logits"
        raise BeseError(f"{path} is of another network: {sign}. Use the code that trained it.")
    return Trained(model, kept.calibration, at.step, at.seconds, folder.saved_starts())


def start_weights(config: Config, data: Dataset) -> dict[str, Tensor]:
    """Of `train.init_from`: a run, a model file, or a sweep that has this run's seed."""
    named = Path(config.train.init_from)
    named = named.parent if named == RunFolder(named.parent).weights else named
    of_seed = named / f"seed{config.train.seed}"
    folder = RunFolder(of_seed if of_seed.is_dir() else named)
    if not (named.is_file() or folder.is_finished()):
        raise BeseError(
            f"--init-from {named}: that is no finished run, no model file, and no sweep that has "
            f"finished seed {config.train.seed}. Name one of those."
        )
    model = read_model(named if named.is_file() else folder.model)
    if model.tokenizer != data.tokenizer:
        raise BeseError(
            f"--init-from {named}: it has another tokenizer than the shards. Train on shards of "
            "its tokenizer."
        )
    weights = model.weights
    if folder.weights.is_file():  # these are not rounded
        kept = decode_checkpoint(folder.weights.read_bytes(), str(folder.weights))
        weights = named_after("average", kept.state)
    if sign := misfit(weights, config):
        raise BeseError(
            f"--init-from {named}: its network has another shape: {sign}. Give this run the same "
            "model settings."
        )
    return weights


def require_start(config: Config, data: Dataset, folder: RunFolder) -> None:
    """A run that has weights of its own no longer needs those that it started from."""
    if config.train.init_from and not folder.has_weights():
        start_weights(config, data)
