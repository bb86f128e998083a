"""The README.md and requirements.txt of a submission folder, written from its runs and config."""

import ast
import json
import re
import sys
from collections.abc import Sequence
from importlib.metadata import packages_distributions, requires
from types import SimpleNamespace
from typing import Any

from bese.data.fineweb import CHALLENGE_REPOSITORY, DOCUMENTS
from bese.data.official import OFFICIAL_VAL_DOCUMENTS
from bese.tokenizers.base import Tokenizer
from model.experiments.origin import departures
from model.experiments.runs import FinishedRun
from model.experiments.tables import markdown_text, seed_table
from model.settings import Settings
from model.submit.shards_script import SHARDS_PACKAGES, tokenizer_name
from model.train.script import HEADING, READABLE_NAME, is_compact

PICTURE = "runs.png"
TEMPLATE = """\
# {name}

By {author} ({github_id}). {blurb}

{table}
The round trip is the score of the model file as read back, by a plain pass: windows that do not
overlap, with no tilt and no test-time training.

![Loss and bits per byte by step and by time, the final scores, and where the bytes go]({picture})

- Hardware: {hardware}
- Data: {data}
- Scored: {val_bytes:,} bytes in {val_tokens:,} tokens, with normalisation `{normalization}`.
  {scope}
- Size: {bytes_code:,} bytes of code and {bytes_model:,} of model, {bytes_total:,} in all.{remarks}

## Techniques

{techniques}

`CONFIG`, at the top of `train_gpt.py`, has every setting.

## Why the score is valid

{validity}

The score is the summed loss in bits, over the UTF-8 bytes of the validation text. The bytes are
counted from the text itself. {proof}

## Run it

`train_gpt.py` holds the config and the code, each module under a heading.{compact}
`make_shards.py` makes its data with `{tokenizer}`, a copy of the tokenizer inside the model file.
It says whether it made the very shards that these runs read. Training and scoring use neither file.
It needs {shards_packages}, which `requirements.txt` names too.

The machine needs Linux, {python} with its headers, {driver}and a C++ compiler.
{documents}

    python3 -m venv .venv && source .venv/bin/activate
    {install}
    {prepare}
{train}

Where the clock ends training, the number of steps and the score vary a little from run to run.

## Check it

`model.bin` is the model of seed {model_seed}, the largest of the runs. It can stay out of a pull
request. This scores a model file again:

    python train_gpt.py --score model.bin --data shards

With the bese package, the first command checks the rules. The second also scores the model, and
looks for validation text in the training shards. The third does so for every seed, from the folder
of the runs that were packed. If `model.bin` lies elsewhere, add `--model FILE`.

    bese-lm check .
    bese-lm check . --data shards
    bese-lm check . --data shards --runs RUNS
"""
COMPACT = f"""
Its code is compressed, and unpacks itself. Read `{READABLE_NAME}` in its place: that is the
same program, as `bese-lm check` shows. Nothing needs it to run, so its bytes do not count."""
OFFICIAL = """This is the challenge's full validation set, as far as bese knows it: the counts
  are the published ones, and the first 200 documents are the same."""
LOSSLESS = """The tokens restore the text exactly, so the model can
compress it to the size that its score implies. A decoder cannot look ahead, so that proves the
above. With the bese package:

    bese-lm compress model.bin TEXT --out text.bz
    bese-lm decompress model.bin text.bz --out restored.txt"""
LOSSY = """**This score is lossy**: the tokens do not restore the
text, so it cannot be compared with a lossless score."""
CHALLENGE_DOCUMENTS = """`curl` streams the challenge's documents. When the script has read enough,
curl reports that it cannot write, which does no harm."""
OWN_DOCUMENTS = """TRAIN and VAL are the documents named above, as JSON lines with a `text` field or
as `.txt` files. If validation was held out of TRAIN, put `--val-share 0.01` or `--val-first N`,
with your figure, in the place of `--val VAL`."""
CHALLENGE_COMMAND = f"""\
curl -fL https://huggingface.co/datasets/{CHALLENGE_REPOSITORY}/resolve/main/{DOCUMENTS} |
        python make_shards.py --train - --val-first {OFFICIAL_VAL_DOCUMENTS} --out shards"""
OWN_COMMAND = "python make_shards.py --train TRAIN --val VAL --out shards"
TORCH_WHEELS = "https://download.pytorch.org/whl/"  # and a build's name, such as cu128
INSTALLED_BUILD = """$(python -c 'import torch; print(torch.__version__.partition("+")[2])')"""

SKIPS = {"added": "U-net skips", "gated": "gated U-net skips", "dense": "dense connections"}
CALIBRATED = "calibrated on training text within the training time"
QUANTIZERS = {
    "nearest": "{bits}-bit round-to-nearest",
    "gptq": "{bits}-bit GPTQ, " + CALIBRATED,
    "trellis": "trellis-coded quantisation with GPTQ's feedback on both sides, " + CALIBRATED,
}
ALWAYS_VALID = (
    "Each token is scored once, by a distribution over the whole vocabulary that sums to 1. It "
    "depends only on the model file and on earlier tokens. No training text is read in scoring."
)
ADAPTERS_VALID = (
    "**Test-time training scores first.** A chunk of tokens is scored, and only then do the "
    "LoRA adapters take a step on it. That step changes later predictions alone. Each document "
    "starts with new adapters, and its chunks are cut by position, never by its length."
)
GLOBAL_VALID = (
    "**The global phases train on scored text only.** After a fixed number of documents, in the "
    "order of the file, all weights learn from those. None of them is scored again."
)
FITTED_VALID = (
    "**The fitted tilt is a mixture of distributions**, whose shares sum to 1: the model's, and "
    "those of the tokens that followed the same context before. Its few weights learn from a "
    "block of tokens only after all of that block is scored."
)
FIXED_VALID = (
    "**A tilt is added to the logits before the softmax**, so the result sums to 1. It is chosen "
    "from the context, with no look at the target."
)
TABLE_VALID = (
    "**The n-gram table is part of the model file.** It is counted from training text within the "
    "training time, and its bytes count against the cap."
)


def submission_readme(
    submission: dict[str, Any], runs: Sequence[FinishedRun], tokenizer: Tokenizer, script: bytes
) -> str:
    """`submission` is the content of submission.json. All of the users' text is escaped."""
    official, first = submission["official_validation"], runs[0]
    fields = {k: markdown_text(v) if isinstance(v, str) else v for k, v in submission.items()}
    parts = {"Tokenizer": f"{tokenizer.kind}, {tokenizer.vocab_size:,} tokens"}
    parts |= techniques(first.settings)
    commands = (
        f"    torchrun --standalone --nproc-per-node {run.result.ranks} train_gpt.py "
        f"--seed {run.result.seed} --data shards"
        for run in runs
    )
    return TEMPLATE.format(
        **fields,
        remarks="".join(f"\n- {markdown_text(x)}" for x in remarks(submission, runs, script)),
        table=seed_table(runs),
        picture=PICTURE,
        scope=OFFICIAL if official else "This is not the challenge's full validation set.",
        techniques="\n".join(f"- **{k}:** {markdown_text(v)}." for k, v in parts.items()),
        validity="\n\n".join(validity(first.settings)),
        proof=LOSSLESS if submission["lossless"] else LOSSY,
        tokenizer=tokenizer_name(tokenizer),
        shards_packages=", ".join(SHARDS_PACKAGES),
        compact=COMPACT * is_compact(script),
        driver="the NVIDIA driver, " * (not submission["hardware"].startswith("CPU")),
        documents=CHALLENGE_DOCUMENTS if official else OWN_DOCUMENTS,
        python=python_name(first.result.packages),
        install="\n    ".join(install_commands(first.result.packages)),
        prepare=CHALLENGE_COMMAND if official else OWN_COMMAND,
        train="\n".join(commands),
    )


def remarks(submission: dict[str, Any], runs: Sequence[FinishedRun], script: bytes) -> list[str]:
    """What a reviewer should know, and would not see in the table."""
    found = [
        f"Seed {seed} ran with {key} = {json.dumps(value)}, which does not change what is learned."
        for seed, row in submission["seed_results"].items()
        for key, value in row.get("settings", {}).items()
    ]
    logs = "".join(run.folder.log.read_text("utf-8", "replace") for run in runs)
    found += [f"The runs were exported again, and {each}." for each in departures(script, logs)]
    if origin := submission.get("init_from"):
        found.append(f"It starts from {origin}, so its training time is not the whole.")
    passages = runs[0].result.preparation.get("prepare_version", 1) > 1
    sought = "It cut long passages of them too." if passages else "It did not look for passages."
    leak_remarks = {
        True: f"A leak check kept the validation documents out of the training shards. {sought}",
        False: "The shards had no leak check, so training may have seen validation text.",
        None: "The runs do not record whether their shards had a leak check.",
    }
    return [*found, leak_remarks[submission["leak_check"]]]


def section(settings: Settings, title: str) -> SimpleNamespace:
    """Not a checked Config, since the values of an edited script may be anything."""
    own = {k.partition(".")[2]: v for k, v in settings.items() if k.startswith(f"{title}.")}
    return SimpleNamespace(**own)


def techniques(settings: Settings) -> dict[str, str]:
    """The config in words, by part of the recipe. Each phrase stands with its condition."""
    model, train, export, scoring = (
        section(settings, title) for title in ("model", "train", "export", "eval")
    )
    recurs = train.recurrence_from != 1 and model.loop_layers and model.loop_repeats
    quantizer = QUANTIZERS.get(str(export.method), "quantisation by {method}")
    coder = "ANS" if export.method == "trellis" else str(export.coder).upper()
    fitted = scoring.fit_tilt and (scoring.tilt or scoring.memory)
    phrases = {
        "Network": {
            f"{model.layers} layers of {model.width}, context {model.seq_len}": True,
            f"{model.heads} heads over {model.kv_heads} key/value head(s)": True,
            f"RoPE on {model.rope_dims} dimensions": True,
            f"an MLP {model.mlp_mult} times as wide, with {model.activation}": True,
            f"depth recurrence, {model.loop_layers} layer(s) run {model.loop_repeats} more "
            "time(s)": recurs,
            f"parallel residuals in {model.parallel_layers} layer(s)": model.parallel_layers,
            "two lanes": model.two_lanes and model.parallel_layers,
            SKIPS.get(str(model.skips), f"skips of the kind {model.skips}"): True,
            "exclusive self-attention (XSA)": model.own_value_layers,
            "a gate on each head": model.head_gate,
            "a gated smear" if model.smear_gate else "a smear": model.smear,
            f"a hashed bigram table of {model.bigram_rows} rows": model.bigram_rows,
            "value embeddings": model.value_layers,
            "document masking": model.documents_apart,
            f"attention to the last {model.attention_span} tokens": model.attention_span,
            f"{model.copy_heads} wired induction head(s)": model.copy_heads,
        },
        "Training": {
            f"Muon and AdamW, {train.batch_tokens} tokens a step": True,
            "Polar Express": train.polar_express,
            "row normalisation": train.normalize_rows,
            "a growing context": train.short_context_until or train.medium_context_until,
            f"an average of the weights (EMA {train.ema_decay})": train.ema_decay,
            "quantisation-aware training at the end": train.qat_below,
        },
        "Export": {
            quantizer.format(**vars(export)): True,
            f"coded with {coder}": True,
            "a compressed script": export.compact_script,
        },
        "Scoring": {
            "document by document": scoring.by_document,
            f"a window that slides by {scoring.stride} tokens": True,
            f"test-time training with LoRA of rank {scoring.ttt_rank}": scoring.ttt_rank,
            "cached keys and values": scoring.ttt_rank and scoring.ttt_cache,
            f"up to {scoring.global_phases} global phase(s)": scoring.global_documents,
            "a tilt from the document's own earlier text": scoring.memory,
            "a tilt from a stored n-gram table": scoring.tilt,
            "a tilt from long matches in earlier text; the tilts fit their own strength": fitted,
        },
    }
    return {part: "; ".join(filter(used.get, used)) for part, used in phrases.items()}


def validity(settings: Settings) -> list[str]:
    """A paragraph for each way of scoring that the config has."""
    scoring = section(settings, "eval")
    reasons = {
        ALWAYS_VALID: True,
        ADAPTERS_VALID: scoring.ttt_rank,
        GLOBAL_VALID: scoring.global_documents,
        FITTED_VALID if scoring.fit_tilt else FIXED_VALID: scoring.tilt or scoring.memory,
        TABLE_VALID: scoring.tilt,
    }
    return [reason for reason, holds in reasons.items() if holds]


def requirement(package: str, used: dict[str, str]) -> str:
    """Pinned or, if the run recorded no version of it, in the range that bese declares."""
    # A version ends before a local part, such as +cpu, which no index need serve.
    if version := re.match(r"\d[\w.!]*", str(used.get(package))):
        return f"{package}=={version[0]}"
    declared = (line for line in requires("bese") or [] if re.match(rf"{package}\b", line))
    return next(declared, package)


def python_name(used: dict[str, str]) -> str:
    """The pinned libraries may have no build for another Python than the run's."""
    version = re.match(r"\d+\.\d+", str(used.get("python")))
    return f"Python {version[0]}" if version else "the Python that the logs name"


def install_commands(used: dict[str, str]) -> list[str]:
    """Only PyTorch's index has torch for each CUDA, and FlashAttention 3 to match."""
    commands = ["pip install -r requirements.txt"]
    if build := re.search(r"\+(cu\d+)\Z", str(used.get("torch"))):
        torch = requirement("torch", used)
        commands.insert(0, f"pip install {torch} --index-url {TORCH_WHEELS}{build[1]}")
    if "flash_attn_3" in used:  # unpinned, since the run's may have been another's build
        index = TORCH_WHEELS + (build[1] if build else INSTALLED_BUILD)
        commands.append(f"pip install --no-deps flash_attn_3 --index-url {index}")
    return commands


def further_requirements(source: bytes) -> list[str]:
    """The libraries that an edit imports at the top of a module."""
    modules = set()
    for node in ast.parse(source).body:
        match node:
            case ast.Import(names):
                modules |= {each.name for each in names}
            case ast.ImportFrom(str(module), level=0):
                modules.add(module)
    archived = re.findall(rf"(?m)^{HEADING}(\w+)", source.decode(errors="replace"))
    libraries = {module.partition(".")[0] for module in modules}
    libraries -= {*sys.stdlib_module_names, *archived}
    libraries -= {"numpy", "torch", "filelock"}  # the last comes with torch
    known = packages_distributions() if libraries else {}
    return [known.get(name, [name])[0] for name in sorted(libraries)]


def requirements(run: FinishedRun, source: bytes) -> str:
    """`source` is the run's readable script."""
    export, used = section(run.settings, "export"), run.result.packages
    coded = export.method == "trellis" or export.coder == "ans"
    names = ["numpy", "torch", "sentencepiece", *["constriction"] * coded]
    lines = [requirement(name, used) for name in names] + further_requirements(source)
    lines.append("# Only make_shards.py needs the rest.")
    lines += [requirement(name, used) for name in SHARDS_PACKAGES if name not in names]
    return "".join(f"{line}\n" for line in lines)
