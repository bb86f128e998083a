"""A plan against its neighbours: the runs to which the rules of model/train/plan.py are fitted.

    python benchmarks/plan.py TEXT --bytes 100000 --minutes 1 --out DIR [--try NAME...]

Every run has one core and the same seed, and is scored on the same text, which the plan holds out.
A NAME is one below, such as decay*2 or wider, or several joined by commas. Finished runs are
kept, so it can be stopped and run again. Run at most as many at once as there are cores.
"""

import argparse
import json
import re
from itertools import accumulate, takewhile
from pathlib import Path

import model
from bese.data.documents import read_documents
from model.settings import Settings, flatten_config, parse_assignments
from model.train.folder import RunFolder
from model.train.plan import WIDTHS

SETTINGS = {
    "decay": ["train.weight_decay"],
    "rate": ["train.matrix_lr", "train.table_lr", "train.scalar_lr"],
    "dropout": ["train.dropout"],
    "vocabulary": ["model.vocab_size"],
    "batch": ["train.batch_tokens"],
}
NEIGHBOURS = ["wider", "narrower", "decay*2", "decay/2", "rate*1.5", "rate/1.5", "desk_best"]


def cut(source: str, size: int, out: Path) -> Path:
    """The first `size` bytes of the documents."""
    texts = [text.encode() for text in read_documents([source])]
    starts = takewhile(size.__gt__, accumulate(map(len, texts), initial=0))
    kept = (text[: size - at].decode(errors="ignore") for text, at in zip(texts, starts))  # noqa: B905
    out.mkdir(parents=True, exist_ok=True)
    (path := out / "text.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in kept))
    return path


def changes(name: str, planned: Settings) -> Settings:
    """Of a scaled setting, or of section.key=value. The other settings are planned to suit."""
    if step := {"wider": 1, "narrower": -1}.get(name):
        return {"model.width": WIDTHS[max(0, WIDTHS.index(planned["model.width"]) + step)]}
    if not (found := re.fullmatch(r"(\w+)([*/])([\d.]+)", name)):
        return parse_assignments([name])
    factor = float(found[3]) ** (1 if found[2] == "*" else -1)
    values = {key: planned[key] * factor for key in SETTINGS[found[1]]}
    return {k: 16 * round(v / 16) if type(planned[k]) is int else v for k, v in values.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--bytes", type=int, default=2**62)
    parser.add_argument("--minutes", type=float, default=1.0)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--try", dest="names", nargs="*", default=NEIGHBOURS)
    flags = parser.parse_args()
    text = cut(flags.source, flags.bytes, flags.out)
    for name in ["plan", *flags.names]:
        folder, settings = RunFolder(flags.out / name.replace("/", "%")), {"train.threads": 1}
        config = name if name == "desk_best" else None
        settings |= {"train.compile": False} if config else {}  # compiling outlasts a minute
        for part in [] if name in ("plan", config) else name.split(","):
            settings |= changes(part, flatten_config(RunFolder(flags.out / "plan").saved_config()))
        if not folder.is_finished():
            wanted = {"text": text, "minutes": flags.minutes, "settings": settings}
            model.fit(config, out=folder.path, resume=True, **wanted)
        result = folder.saved_result()
        scores = f"plain {result.roundtrip_val_bpb:.4f}  final {result.val_bpb:.4f}"
        print(f"{name:24} {scores}  {result.steps:5} steps  {result.parameters:9,} weights")


if __name__ == "__main__":
    main()
