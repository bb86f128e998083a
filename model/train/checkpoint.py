"""All that a run needs to go on as if it had never stopped."""

from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from model.export.archive import ArchiveFormat
from model.export.gptq import Calibration
from model.nn.ngram import NgramTable
from model.train.schedule import Position

CHECKPOINT_FORMAT = ArchiveFormat("checkpoint", b"BESECKPT", 2)  # version 1 has no context


@dataclass(frozen=True)
class Checkpoint:
    position: Position
    data_fingerprint: str
    state: dict[str, Tensor]
    ngrams: NgramTable
    calibration: Calibration  # empty until the last step is done

    def encode(self) -> bytes:
        tensors = self.state | {f"ngram.{name}": t for name, t in vars(self.ngrams).items()}
        tensors |= {f"calibration.{name}": sums for name, sums in self.calibration.items()}
        meta = {"position": asdict(self.position), "data_fingerprint": self.data_fingerprint}
        arrays = {name: (tensor.numpy(), "raw") for name, tensor in tensors.items()}
        return CHECKPOINT_FORMAT.pack(meta, arrays)


def decode_checkpoint(blob: bytes, source: str) -> Checkpoint:
    archive = CHECKPOINT_FORMAT.unpack(blob, source)
    state = {name: torch.from_numpy(array) for name, array in archive.arrays.items()}
    table = NgramTable(*(state.pop(f"ngram.{n}") for n in ("after_token", "pairs", "after_pair")))
    measured = [name for name in state if name.startswith("calibration.")]
    calibration = {name.removeprefix("calibration."): state.pop(name) for name in measured}
    position = Position(**archive.meta["position"])
    return Checkpoint(position, archive.meta["data_fingerprint"], state, table, calibration)
