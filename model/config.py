"""Every setting of a run. The defaults are the `bese` recipe; configs/bese.toml explains each."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

from bese.errors import BeseError

MAX_BYTES = 16_000_000  # the challenge's caps: code and model together,
MAX_SECONDS = 600  # and training or scoring
PRECISIONS = ("bf16", "fp16", "fp32")


def setting(default: float, low: float, high: float = 2**53) -> Any:
    """A number that must lie between `low` and `high`, both included."""
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Section:
    """Checks the type and range of each field once, when a section is made."""

    title: ClassVar[str]

    def __post_init__(self) -> None:
        wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
        for item in fields(self):
            value: Any = getattr(self, item.name)
            if item.type is float and type(value) is int:
                value = float(str(value))  # infinite, if it is too large
                object.__setattr__(self, item.name, value)
            self.require(type(value) is item.type, item.name, wanted[item.type])  # type: ignore[index]
            if item.type is str:  # a path may be any bytes, which TOML cannot hold
                plain = value == value.encode(errors="replace").decode()
                self.require(plain, item.name, "UTF-8, to be stored. Rename what it names")
            if "range" in item.metadata:
                low, high = item.metadata["range"]
                bounds = f"at least {low}" if value < low else f"between {low} and {high}"
                self.require(low <= value <= high, item.name, bounds)

    def require(self, holds: bool, name: str, wanted: str) -> None:
        if not holds:
            raise BeseError(f"{self.title}.{name} is {getattr(self, name)!r}. It must be {wanted}.")


@dataclass(frozen=True)
class DataConfig(Section):
    title = "data"
    path: str = ""
    tokenizer: str = ""
    kind: str = ""
    stand_in: str = "bese288"


@dataclass(frozen=True)
class ModelConfig(Section):
    title = "model"
    vocab_size: int = setting(0, 0, 65_536)
    bos_id: int = setting(1, 0, 65_535)
    seq_len: int = setting(2048, 1, 2**20)
    layers: int = setting(11, 1, 1024)
    width: int = setting(512, 1, 2**16)
    heads: int = setting(8, 1)
    kv_heads: int = setting(4, 1)
    mlp_mult: float = setting(3.0, 0, 64)
    activation: str = "leaky_relu_squared"
    mlp_leak: float = setting(0.5, 0, 1)
    rope_dims: int = setting(16, 2)
    rope_base: float = setting(10_000.0, 1)
    logit_cap: float = setting(30.0, 0, 1e30)
    q_gain: float = setting(5.0, 0)
    bigram_rows: int = setting(2048, 0, 2**24)
    bigram_width: int = setting(128, 1, 2**16)
    value_width: int = setting(128, 1, 2**16)
    value_layers: int = setting(2, 0)
    parallel_layers: int = setting(4, 0)
    own_value_layers: int = setting(4, 0)
    loop_layers: int = setting(3, 0)
    loop_repeats: int = setting(2, 0, 64)
    smear: bool = True
    damp_by_depth: bool = True
    head_gate: bool = False
    documents_apart: bool = False
    skips: str = "added"
    two_lanes: bool = False
    smear_gate: bool = False
    attention_span: int = setting(0, 0, 2**20)
    copy_heads: int = setting(0, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            self.width % self.heads == 0, "width", f"a multiple of model.heads ({self.heads})"
        )
        self.require(
            self.heads % self.kv_heads == 0,
            "heads",
            f"a multiple of model.kv_heads ({self.kv_heads})",
        )
        self.require(
            self.rope_dims % 2 == 0 and self.rope_dims <= self.head_width,
            "rope_dims",
            f"even, and at most model.width / model.heads ({self.head_width})",
        )
        self.require(self.mlp_width > 0, "mlp_mult", "large enough for one hidden unit")
        self.require(
            not self.copy_heads
            or (self.width % self.copy_heads == 0 and self.width <= 256 * self.copy_heads),
            "copy_heads",
            f"0, or divide model.width ({self.width}) into heads of at most 256",
        )
        few = self.layers + len(self.repeated_layers()) <= 1024  # their weights go with the square
        self.require(few or self.skips != "dense", "skips", "another with over 1024 passes")

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def mlp_width(self) -> int:
        return round(self.width * self.mlp_mult)

    def repeated_layers(self) -> list[int]:
        """The extra passes that recurrence inserts after the middle layer."""
        end = self.layers // 2 + 1
        return list(range(max(0, end - self.loop_layers), end)) * self.loop_repeats


@dataclass(frozen=True)
class TrainConfig(Section):
    title = "train"
    seed: int = setting(1337, 0, 2**32 - 1)
    init_from: str = ""
    iterations: int = setting(20_000, 1)
    max_seconds: float = setting(600.0, 0)
    batch_tokens: int = setting(786_432, 1, 2**31)
    micro_batch_tokens: int = setting(98_304, 1)
    window_tokens: int = setting(0, 0)
    row_tokens: int = setting(0, 0)
    shuffle: bool = False
    precision: str = "auto"
    compile: bool = True
    compile_on_clock: bool = False
    threads: int = setting(0, 0, 4096)
    matrix_lr: float = setting(0.022, 0, 1e35)
    table_lr: float = setting(0.035, 0, 1e35)
    scalar_lr: float = setting(0.025, 0, 1e35)
    weight_decay: float = setting(0.095, 0, 100)
    table_decay: float = setting(-1.0, -1, 100)
    scalar_decay: float = setting(-1.0, -1, 100)
    dropout: float = setting(0.0, 0, 0.9)
    last_decay_share: float = setting(1.0, 0, 1)
    momentum_start: float = setting(0.92, 0, 1)
    momentum: float = setting(0.99, 0, 1)
    momentum_steps: int = setting(1500, 1)
    normalize_rows: bool = False
    polar_express: bool = False
    adam_beta2: float = setting(0.95, 0, 0.999999)
    grad_clip: float = setting(0.3, 0)
    warmup_steps: int = setting(0, 0)
    warmdown_steps: int = setting(5000, 0)
    warmdown_share: float = setting(1.0, 0, 1)
    min_rate: float = setting(0.0, 0, 1)
    ema_decay: float = setting(0.9965, 0, 0.999999)
    span_share: float = setting(0.08, 0, 1e6)
    held_out_share: float = setting(0.05, 0, 0.5)
    recurrence_from: float = setting(0.35, 0, 1)
    short_context_until: float = setting(0.0, 0, 1)
    medium_context_until: float = setting(0.0, 0, 1)
    qat_below: float = setting(0.15, 0, 1)
    ngram_tokens: int = setting(100_000_000, 0)
    ngram_pairs: int = setting(65_536, 0)
    calibration_tokens: int = setting(1_572_864, 1)
    log_every: int = setting(500, 1)
    val_every: int = setting(4000, 0)
    checkpoint_every: int = setting(2000, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        known = self.precision in ("auto", *PRECISIONS)
        self.require(known, "precision", "auto, bf16, fp16 or fp32")


@dataclass(frozen=True)
class ExportConfig(Section):
    title = "export"
    method: str = "nearest"
    bits: int = 6
    coder: str = "lzma"
    max_bytes: int = setting(MAX_BYTES, 1)
    max_model_bytes: int = setting(MAX_BYTES, 1)
    compact_script: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(
            self.method in ("nearest", "gptq", "trellis"), "method", "nearest, gptq or trellis"
        )
        self.require(self.bits in (6, 8), "bits", "6 or 8")
        self.require(self.coder in ("lzma", "ans", "zlib"), "coder", "lzma, ans or zlib")

    @property
    def levels(self) -> int:
        """The largest code of a layer matrix."""
        return 2 ** (self.bits - 1) - 1

    @property
    def used_coder(self) -> str:
        """Trellis codes are no smaller than others unless the coder knows their states."""
        return "ans" if self.method == "trellis" else self.coder

    def model_budget(self, code_bytes: int) -> int:
        """The most bytes that the model file may take beside a script of `code_bytes`."""
        self.require(self.max_bytes > code_bytes, "max_bytes", f"over the code's {code_bytes:,}")
        return min(self.max_model_bytes, self.max_bytes - code_bytes)


@dataclass(frozen=True)
class EvalConfig(Section):
    title = "eval"
    stride: int = setting(64, 1)
    tilt: float = setting(0.15, 0, 100)
    by_document: bool = False
    memory: float = setting(0.0, 0, 4)
    ttt_rank: int = setting(0, 0, 1024)
    ttt_rate: float = setting(1e-4, 0, 1)
    ttt_chunk: int = setting(48, 1, 2**20)
    batch_tokens: int = setting(262_144, 1)
    fit_tilt: bool = False
    ttt_cache: bool = False
    ttt_adapters: str = "fixed"
    ttt_decay: float = setting(0.0, 0, 100)
    ttt_late_chunk: int = setting(0, 0, 2**20)
    global_documents: int = setting(0, 0)
    global_phases: int = setting(1, 1)
    global_rate: float = setting(1e-3, 0, 1)
    global_tokens: int = setting(32_768, 1, 2**31)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.ttt_adapters in ("fixed", "learned"), "ttt_adapters", "fixed or learned")
        for name in ("memory", "ttt_rank", "global_documents"):
            self.require(
                self.by_document or not getattr(self, name),
                name,
                "0 unless eval.by_document is true",
            )

    @property
    def fitted(self) -> bool:
        """Whether there is a tilt, and it finds its own strength."""
        return self.fit_tilt and bool(self.tilt or self.memory)

    @property
    def cached(self) -> bool:
        return self.ttt_cache and bool(self.ttt_rank)


@dataclass(frozen=True)
class Config:
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)

    def __post_init__(self) -> None:
        length, window = self.model.seq_len, self.stepped.seq_len
        name = "model.seq_len" if window == length else "train.window_tokens"
        whole = self.train.batch_tokens % window == 0
        self.train.require(whole, "batch_tokens", f"a multiple of {name} ({window})")
        self.eval.require(self.eval.stride <= length, "stride", f"at most model.seq_len ({length})")

    @property
    def stepped(self) -> ModelConfig:
        """The network as a training step runs it, which may be on shorter windows."""
        window = min(self.train.window_tokens, self.train.batch_tokens)
        # A layer that attends further would meet distances in scoring that it has never seen.
        shorter = 0 < self.model.attention_span <= window < self.model.seq_len
        return replace(self.model, seq_len=window) if shorter else self.model

    @property
    def segmented(self) -> bool:
        """Whether training attends within segments, and not within whole windows."""
        grows = self.train.short_context_until or self.train.medium_context_until
        return self.model.documents_apart or bool(grows)

    @property
    def row_windows(self) -> int:
        """Windows in a row of consecutive tokens: the most allowed that divide the batch."""
        window = self.stepped.seq_len
        windows = self.train.batch_tokens // window
        most = min(windows, self.train.row_tokens // window) if self.model.documents_apart else 1
        return next(count for count in range(max(1, most), 0, -1) if windows % count == 0)
