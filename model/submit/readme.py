"""The README.md of a submission folder."""

import json
from collections.abc import Sequence
from typing import Any

from model.submit.departures import departures
from model.submit.finished import FinishedRun, seed_table
from model.submit.markup import markdown_text
from model.train.identity import READABLE_NAME, is_compact

TEMPLATE = """\
# {name}

By {author} ({github_id}). {blurb}

{table}
- Hardware: {hardware}
- Data: {data}
- Scored: {val_bytes:,} bytes in {val_tokens:,} tokens, with normalisation `{normalization}`.
  {scope}
- Size: {bytes_code:,} bytes of code and {bytes_model:,} of model, {bytes_total:,} in all.{remarks}

## Run it

`train_gpt.py` holds the code and the config, and needs only `requirements.txt`.{compact}
Make its shards with bese. `{tokenizer}` is a copy of the tokenizer inside `model.bin`.

    {prepare}
    torchrun --standalone --nproc-per-node {ranks} train_gpt.py --seed {model_seed} --data shards

## Check it

`model.bin` is the model of seed {model_seed}, the largest of the runs. The first command checks
the rules. The second also scores the model again.

    bese-lm check .
    bese-lm check . --data shards

## The byte count

The score is the summed loss in bits, over the UTF-8 bytes of the validation text. The bytes are
counted from the text itself. Every token is scored once, from earlier tokens only. {proof}
"""
COMPACT = f"""
Its code is compressed, and unpacks itself. Read `{READABLE_NAME}` in its place: that is the
same program, as `bese-lm check` shows. Nothing needs it to run, so its bytes do not count."""
LOSSLESS = """The tokens
restore the text exactly, so the model can compress it to the size that its score implies:

    bese-lm compress model.bin TEXT --out text.bz
    bese-lm decompress model.bin text.bz --out restored.txt"""
LOSSY = """**This score is
lossy**: the tokens do not restore the text, so it cannot be compared with a lossless score."""


def submission_readme(
    submission: dict[str, Any], runs: Sequence[FinishedRun], tokenizer: str
) -> str:
    official = submission["official_validation"]
    normalization = "challenge" if submission["normalization"] == "challenge" else "none"
    own_files = f"prepare --train TRAIN --val VAL --normalize {normalization}"
    fields = {k: markdown_text(v) if isinstance(v, str) else v for k, v in submission.items()}
    remarks = [
        f"Seed {seed} ran with {key} = {json.dumps(value)}, which does not change what is learned."
        for seed, row in submission["seed_results"].items()
        for key, value in row.get("settings", {}).items()
    ]
    logs = "".join(run.folder.log.read_text(errors="replace") for run in runs)
    found = departures(runs[0].folder.saved_script(), logs)
    remarks += [f"The runs were exported again, and {each}." for each in found]
    if origin := submission.get("init_from"):
        remarks.append(f"It starts from {origin}, so its training time is not the whole.")
    return TEMPLATE.format(
        **fields,
        remarks="".join(f"\n- {markdown_text(remark)}" for remark in remarks),
        table=seed_table(runs),
        scope=f"This is {'' if official else 'not '}the challenge's full validation set.",
        tokenizer=tokenizer,
        compact=COMPACT * is_compact(runs[0].folder.saved_script()),
        prepare=f"bese {'fineweb' if official else own_files} --tokenizer {tokenizer} --out shards",
        ranks=runs[0].result.ranks,
        proof=LOSSLESS if submission["lossless"] else LOSSY,
    )
