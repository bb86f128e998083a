"""The model file: weights, config, tokenizer and n-gram table, all that scoring needs."""

from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bese.errors import BeseError
from model.config import EvalConfig, ExportConfig, ModelConfig
from model.export.archive import Archive, ArchiveFormat
from model.export.gptq import CalibratedRounding
from model.export.quantize import quantize_rows, row_scales
from model.nn.gpt import GPT
from model.nn.network import Architecture, declarations
from model.nn.ngram import NgramTable
from model.nn.probe import PROBE_SHAPE, exact_network, probe_logits
from model.nn.weights import Declarations, Role

MODEL_FORMAT = ArchiveFormat("model file", b"BESEMODL", 3)  # version 1 has no probe
INT8_LEVELS = 127
PROBE_TOLERANCE = 1e-5  # the probe is stored as fp32


class OtherNetworkError(BeseError):
    """A sound model file, which this code would score wrongly."""

    def __init__(self, source: str, sign: str, probed: bool = True) -> None:
        beside = Path(source).with_name("train_gpt.py")
        script = beside if beside.is_file() else "the train_gpt.py of the run that wrote it"
        remedy = f"{script}, which takes `--score MODEL_FILE --data SHARDS`"
        remedy = remedy if probed else "the bese that trained it"  # whose script cannot score
        super().__init__(
            f"{source} was made by other code than this network: {sign}. Score it with {remedy}."
        )


@dataclass(frozen=True)
class TrainedModel:
    config: ModelConfig
    scoring: EvalConfig
    recurrent: bool
    weights: dict[str, Tensor]  # fp32, on the CPU
    ngrams: NgramTable
    tokenizer: bytes
    architecture: Architecture = GPT

    @property
    def declared(self) -> Declarations:
        return declarations(self.architecture, self.config)

    def probe(self) -> Tensor:
        network = exact_network(self.architecture, self.config)
        network.load_state_dict(self.weights)
        return probe_logits(network, self.recurrent)

    def gives(self, probe: np.ndarray) -> bool:
        found, close = self.probe().numpy(), PROBE_TOLERANCE
        return found.shape == probe.shape and np.allclose(found, probe, close, close)


def draft_model(
    model: TrainedModel,
    step: float,
    export: ExportConfig,
    rounding: CalibratedRounding | None = None,
) -> bytes:
    """A file of the final size, which `add_probe` completes. `rounding` rounds by GPTQ."""
    arrays, steps = {}, {}
    for name, weight in model.weights.items():
        role = model.declared[name].role
        if role is Role.SCALARS:
            arrays[name] = weight.half().numpy(), "lzma"
            continue
        levels = export.levels if role is Role.MATRIX else INT8_LEVELS
        if rounding and name in rounding.sizes:
            steps[name] = step
            codes, exponents = rounding.quantize(name, step, levels)
        else:
            steps[name] = step * export.levels / levels  # INT8 beside INT6: two more bits
            codes, exponents = quantize_rows(weight, steps[name], levels)
        arrays[name] = codes.to(torch.int8).numpy(), export.coder
        arrays[f"{name}.exponents"] = exponents.to(torch.uint8).numpy(), "lzma"
    gaps = np.diff(model.ngrams.pairs.numpy(), prepend=0)
    arrays["ngram.after_token"] = model.ngrams.after_token.int().numpy(), "lzma"
    arrays["ngram.pair_gaps"] = gaps.astype(np.uint32), "lzma"
    arrays["ngram.after_pair"] = model.ngrams.after_pair.numpy().astype(np.uint16), "lzma"
    arrays["tokenizer"] = np.frombuffer(model.tokenizer, np.uint8), "tokenizer"
    arrays["probe"] = np.zeros(PROBE_SHAPE, "<f4"), "raw"
    meta = {
        "model": asdict(model.config),
        "eval": asdict(model.scoring),
        "recurrent": model.recurrent,
        "steps": steps,
    }
    return MODEL_FORMAT.pack(meta, arrays)


def add_probe(blob: bytes, architecture: Architecture) -> bytes:
    model = unpack_model(MODEL_FORMAT.unpack(blob, "the export"), "the export", architecture)
    return MODEL_FORMAT.with_ending(blob, model.probe().numpy().astype("<f4").tobytes())


def encode_model(
    model: TrainedModel,
    step: float,
    export: ExportConfig,
    rounding: CalibratedRounding | None = None,
) -> bytes:
    return add_probe(draft_model(model, step, export, rounding), model.architecture)


def decode_model(blob: bytes, source: str, architecture: Architecture = GPT) -> TrainedModel:
    archive = MODEL_FORMAT.unpack(blob, source)
    model, stored = unpack_model(archive, source, architecture), archive.arrays.get("probe")
    if stored is not None and not model.gives(stored):
        raise OtherNetworkError(source, "the same weights give other logits")
    return model


def matching_declarations(
    archive: Archive, source: str, architecture: Architecture
) -> Declarations:
    """The network's, if the file has just those weights, and no setting that it lacks."""
    other = partial(OtherNetworkError, source, probed="probe" in archive.arrays)
    for section in (ModelConfig, EvalConfig):
        for name in archive.meta[section.title].keys() - {item.name for item in fields(section)}:
            raise other(f"it has a setting {section.title}.{name}")
    try:
        declared = declarations(architecture, ModelConfig(**archive.meta["model"]))
    except BeseError as error:
        raise other(str(error).removesuffix(".")) from error
    names = {name for name in archive.arrays if "." not in name} - {"tokenizer", "probe"}
    for name in sorted(names ^ declared.keys()):
        raise other(f"it {'has' if name in names else 'lacks'} a weight {name}")
    for name, weight in declared.items():
        if (shape := archive.arrays[name].shape) != weight.shape:
            raise other(f"its {name} has the shape {shape}")
    return declared


def unpack_model(archive: Archive, source: str, architecture: Architecture) -> TrainedModel:
    meta, arrays = archive.meta, archive.arrays
    try:
        weights = {}
        for name in matching_declarations(archive, source, architecture):
            weights[name] = torch.from_numpy(arrays[name]).float()
            if name in meta["steps"]:
                # By way of fp64, so that every machine arrives at the very same fp32 scales.
                exponents = torch.from_numpy(arrays[f"{name}.exponents"]).double()
                weights[name] *= row_scales(exponents, meta["steps"][name]).float()
        after_token, gaps, after_pair = (
            torch.from_numpy(arrays[f"ngram.{part}"].astype(np.int64))
            for part in ("after_token", "pair_gaps", "after_pair")
        )
        ngrams = NgramTable(after_token, gaps.cumsum(0), after_pair)
        settings = ModelConfig(**meta["model"]), EvalConfig(**meta["eval"]), meta["recurrent"]
        return TrainedModel(*settings, weights, ngrams, arrays["tokenizer"].tobytes(), architecture)
    except (AttributeError, KeyError, TypeError, RuntimeError) as error:
        raise MODEL_FORMAT.damaged(source, f"its parts do not fit together ({error})") from error


def read_model(path: Path) -> TrainedModel:
    return decode_model(path.read_bytes(), str(path))


def stored_tokenizer(blob: bytes, source: str) -> bytes:
    """Of any model file, whatever network made it."""
    arrays = MODEL_FORMAT.unpack(blob, source).arrays
    if "tokenizer" not in arrays:
        raise MODEL_FORMAT.damaged(source, "it has no tokenizer")
    return arrays["tokenizer"].tobytes()
