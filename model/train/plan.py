"""The rules by which a run is planned: from text, speed, minutes and size to every setting.

The width is the one dial. Three things bound it: the arithmetic that the minutes buy, the text, and
the size. The other settings follow from it, and from how often the text is then read. The formulas
pass through the best network for five minutes of an fp32 core at a width of 96, and the
challenge's records at 512. benchmarks/plan.py repeats the runs to which the rest were fitted.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from model.config import Config, ModelConfig
from model.nn import build_network, token_flops
from model.nn.network import declarations
from model.nn.weights import Role
from model.recipes import CONFIG_FOLDER, load_config
from model.settings import BASE, Settings
from model.train.sizing import step_rate

RECIPE = "desk_best"  # gives what no rule below does
# Between multiples of 32, heads get widths that a GPU's attention lacks and a CPU is slow at.
WIDTHS = (16, 32, 48, *range(64, 256, 32), *range(256, 512, 64), *range(512, 2049, 128))
LARGE = 256  # the width from which a network learns to use long attention in its layers
BYTES_PER_TOKEN = 3  # until the tokenizer is known
BYTES_PER_WEIGHT = 0.42  # in a file that is full. The desk track's has 0.37, the records' 0.44.
COMPILE_SECONDS = {False: 70, True: 120}  # on a CPU, and on a GPU
GPU_STEPS_A_SECOND = 25  # at most, however small the batch: the host must launch each kernel


@dataclass(frozen=True)
class Budget:
    seconds: float
    size: int  # bytes of the model file
    rate: float  # FLOP a second in large products, of all ranks together
    cores: float = 1  # none on a GPU
    ranks: int = 1

    @property
    def on_gpu(self) -> bool:
        return not self.cores

    def flops_if(self, compiled: bool, width: int) -> float:
        seconds = self.seconds - COMPILE_SECONDS[self.on_gpu] * compiled
        # A rank's threads share its small operators badly: two are about 1.4 times as fast as one.
        cores = min(self.cores, math.sqrt(self.cores * self.ranks))
        return seconds * step_rate(self.rate, cores, width, compiled)

    def compiles(self, width: int) -> bool:
        """With a margin, since a compiler may take longer."""
        return self.flops_if(True, width) > 1.1 * self.flops_if(False, width)

    def flops(self, width: int) -> float:
        return self.flops_if(self.compiles(width), width)

    def tokens(self, stepped: ModelConfig) -> float:
        """That this network can train on."""
        return self.flops(stepped.width) / token_flops(stepped, bool(stepped.loop_layers))


@dataclass(frozen=True)
class Corpus:
    """In tokens."""

    tokens: float
    vocab_size: int = 0  # 0 while the tokenizer is still to be chosen
    val_tokens: int = 0
    longest_val: int = 0  # of one validation document
    letters: int = 0  # common characters beyond ASCII, which each need a token


def between(width: int, at_96: float, at_512: float) -> float:
    """The power of the width that has these two values."""
    return at_96 * (at_512 / at_96) ** math.log(width / 96, 512 / 96)


def power_of_2(value: float) -> int:
    return 2 ** round(math.log2(max(1, value)))


def config_of(settings: Settings, asked: Settings) -> Config:
    own = {key: value for key, value in settings.items() if key != BASE}
    return load_config(CONFIG_FOLDER / f"{RECIPE}.toml", asked, own)


def of_network(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key.startswith("model.")}


def model_of(network: Settings, asked: Settings) -> ModelConfig:
    """With a batch that suits any window."""
    any_window = {"train.batch_tokens": "seq_len", "train.window_tokens": 0}
    return config_of(network | any_window, of_network(asked)).model


# The network


def network_of(width: int, corpus: Corpus, size: int) -> Settings:
    large, narrow = width >= LARGE, width <= 128
    vocab = min(between(width, 1024, 8192), 8192, 1.7 * corpus.tokens**0.5)
    vocab = min(vocab + corpus.letters, size / 100)
    rows = min(32768, corpus.tokens / 128, size / 10)
    return {
        "model.vocab_size": corpus.vocab_size or max(320, 64 * round(vocab / 64)),
        "model.width": width,
        "model.layers": max(1, round(between(width, 4, 11))),
        "model.heads": "width / 32" if narrow else "kv_heads * 2",
        "model.kv_heads": 1 if narrow else "width / 128",
        "model.copy_heads": 1 if narrow else "heads",
        "model.mlp_mult": 4.0 if large else 3.0,
        "model.q_gain": round(min(5.25, max(2, between(width, 2, 5.25))), 2),
        "model.seq_len": 512 * min(6, round(6 * width / 512)) if large else 1024,
        "model.attention_span": 0 if large else 32 if narrow else 64,
        "model.bigram_rows": 0 if large or rows < 2048 else power_of_2(rows),
        "model.value_layers": int(64 <= width < LARGE),
    }


def file_bytes(model: ModelConfig) -> float:
    """About, with the header and the tokenizer."""
    weights = declarations(build_network, model).values()
    each = (w.shape.numel() * (2 if w.role is Role.SCALARS else BYTES_PER_WEIGHT) for w in weights)
    return 3000 + 2.5 * model.vocab_size + sum(each)


def choose_network(budget: Budget, corpus: Corpus, asked: Settings) -> Settings:
    by_arithmetic = 96.0
    for _ in range(3):  # a wider network gets more of the machine
        share = budget.flops(round(by_arithmetic)) / 8e12
        by_arithmetic = 96 * share ** (0.19 if share > 1 else 0.1)  # narrower ones save little time
    wanted = min(by_arithmetic, 64 * (corpus.tokens / 7000) ** 0.25)
    nearest = min(WIDTHS, key=lambda width: abs(math.log(width / wanted)))
    choices = [width for width in reversed(WIDTHS) if width <= nearest]
    for width in [own] if type(own := asked.get("model.width")) is int and own > 0 else choices:
        network = network_of(width, corpus, budget.size)
        if file_bytes(model_of(network, asked)) <= budget.size:
            break
    # Where the size leaves arithmetic unused, the middle layers run three times.
    if wanted > 1.3 * width and by_arithmetic > 128:
        network |= {"model.loop_layers": "layers * 0.27"}
    return network


# Training it


def choose_training(budget: Budget, corpus: Corpus, model: ModelConfig, tuning: bool) -> Settings:
    width, large = model.width, not 0 < model.attention_span <= 256
    window = model.seq_len if large else min(model.seq_len, 256)
    affordable = budget.tokens(replace(model, seq_len=window))
    most = corpus.tokens * (10 if tuning else 40)  # more epochs gain nothing
    tokens = min(affordable, most)
    steps = 2200 * (tokens / 5e6) ** 0.1
    if budget.on_gpu:
        steps = min(steps, GPU_STEPS_A_SECOND * budget.seconds)
    rows = max(power_of_2(tokens / steps / window), power_of_2(1024 / window), budget.ranks)
    batch = rows * window
    steps, epochs = max(1, tokens / batch), tokens / corpus.tokens
    epochs, share = max(1, epochs), 0.3 if tuning else 1
    rate = between(max(96, min(width, 512)), 0.022, 0.028)
    boost = epochs**0.15  # the noise of larger steps regularises too
    # How many times over the decay would wipe the weights (Wang and Aitchison, arXiv:2405.13698).
    wipes = min(12, between(max(96, width), 1.6, 12)) * epochs**0.65
    decay = min(4.0, wipes / (boost * rate * steps))
    return {
        "train.max_seconds": budget.seconds,
        "train.iterations": max(20, min(20_000, round(most / batch))),
        "train.compile": affordable < 1.5 * most and budget.compiles(width),
        "train.compile_on_clock": True,
        "train.threads": 0,
        # Weights that were trained with recurrence keep it, whatever this says.
        "train.recurrence_from": 0.35 if model.loop_layers and not tuning else 1.0,
        "train.window_tokens": window,
        "train.row_tokens": batch // 8 if large else 0,
        "train.batch_tokens": batch,
        "train.matrix_lr": share * boost * rate,
        "train.table_lr": share * boost * 0.035,
        "train.scalar_lr": share * boost * 0.025,
        "train.weight_decay": share * decay,
        "train.dropout": 0.1 * max(0.0, math.log2(epochs / 12)),
        "train.momentum": 0.97 if width >= LARGE else 0.95,
        "train.momentum_steps": math.ceil(steps * min(0.3, between(width, 0.1, 0.3))),
        "train.warmup_steps": math.ceil(steps / 20) * tuning,
        "train.warmdown_steps": 20_000,
        "train.ema_decay": 1 - 1 / max(1, 0.04 * steps),
        "train.calibration_tokens": max(16_384, 2 * batch),
        "train.log_every": max(10, 10 * round(steps / 200)),
        "train.val_every": 0,
        # Strong decay leaves small weights, which a step of test-time training moves further.
        "eval.ttt_rate": min(between(max(96, width), 0.0002, 0.00008), 0.000025 / decay),
    }


def choose_scoring(budget: Budget, corpus: Corpus, model: ModelConfig) -> Settings:
    """Test-time training is left out where it would take over half the minutes."""
    work = 11 * corpus.val_tokens * token_flops(model, True) / budget.rate
    seconds = work + 0.0003 * corpus.longest_val  # a document's chunks go one after the other
    scoring: Settings = {"eval.ttt_rank": 32 if seconds < budget.seconds / 2 else 0}
    # The trellis pays only where the size is a limit.
    roomy = 2.5 * file_bytes(model) < budget.size
    return scoring | {"export.method": "nearest" if roomy else "trellis", "export.coder": "lzma"}


def plan(
    budget: Budget, corpus: Corpus, asked: Settings, start: Settings | None = None
) -> Settings:
    """As a config file has them. `start` has the `model` settings of weights to go on from.

    Of what is `asked`, only the `model` settings are among them, since the rest must suit those.
    """
    network = start or choose_network(budget, corpus, asked)
    model = model_of(network, asked)
    settings: dict[str, Any] = {BASE: RECIPE, "export.max_model_bytes": budget.size, **network}
    settings |= choose_training(budget, corpus, model, tuning=bool(start))
    settings |= choose_scoring(budget, corpus, model)
    rounded = {k: float(f"{v:.4g}") if type(v) is float else v for k, v in settings.items()}
    return rounded | of_network(asked)
