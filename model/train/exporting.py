"""The second stage of a run: from averaged weights to a model file on disk."""

import hashlib
from dataclasses import dataclass

from model.export.budget import fit_model
from model.train.setup import Setup
from model.train.training import Trained


@dataclass(frozen=True)
class Exported:
    blob: bytes  # as read back from the disk
    sha256: str
    bytes_total: int


def export_stage(setup: Setup, trained: Trained) -> Exported:
    log, keeper, export = setup.log, setup.keeper, setup.config.export

    def write() -> bytes:
        with keeper.after_training():
            blob, step = fit_model(trained.model, export, setup.budget, trained.rounding())
            written = keeper.put(keeper.folder.model, blob)
        log.line(f"quantization_step:{step:.4f} qat_step:{setup.plan.step:.4f}")
        return written.read_bytes()

    blob, kind = setup.world.on_first(write), f"int{export.bits}+{export.coder}"
    exported = Exported(blob, hashlib.sha256(blob).hexdigest(), len(blob) + len(setup.script))
    log.line(f"Serialized model {kind}: {len(blob)} bytes")
    log.line(f"Code size: {len(setup.script)} bytes")
    log.line(f"Total submission size {kind}: {exported.bytes_total} bytes")
    log.line(f"model_sha256:{exported.sha256}")
    return exported
