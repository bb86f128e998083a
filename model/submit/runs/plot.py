"""One picture of some runs: loss and bits per byte by step and by time, and where the bytes go."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bese.errors import BeseError
from bese.files import atomic_output
from model.config import ModelConfig
from model.export.modelfile import MODEL_FORMAT
from model.nn.gpt import GPT
from model.nn.network import declarations
from model.train.folder import RunFolder

CURVES = {
    "mean_train_loss": "training loss (nats a token)",
    "val_bpb": "validation bits per byte, plain pass",
}
ALONG = {"step": "step", "train_seconds": "training time (s)"}


def bytes_by_part(folder: RunFolder) -> dict[str, int]:
    """Adds up to the model file and the script."""
    blob = folder.model.read_bytes()
    declared = declarations(GPT, ModelConfig())  # for a run whose settings this network lacks
    with suppress(BeseError):
        declared = declarations(GPT, folder.saved_config().model)
    parts = {name: weight.part for name, weight in declared.items()} | {"ngram": "n-gram table"}
    sizes: Counter[str] = Counter()
    for array, size in MODEL_FORMAT.unpack(blob, str(folder.model)).stored_bytes.items():
        name = array.partition(".")[0]
        # What this network does not declare, such as the tokenizer, goes by its own name.
        if name != "probe" and (part := parts.get(name, name)):
            sizes[part] += size
    sizes["scales, header"] = len(blob) - sum(sizes.values())
    return {**sizes} | {"code": folder.saved_result().bytes_code}


def draw_bytes(axes: Axes, folders: Sequence[RunFolder]) -> None:
    exported = [bytes_by_part(f) for f in folders if f.model.exists() and f.result.exists()]
    if not exported:
        axes.text(0.5, 0.5, "no model file", ha="center")
        axes.set_axis_off()
        return
    parts = dict.fromkeys(part for run in exported for part in run)
    means = {part: sum(run.get(part, 0) for run in exported) / len(exported) for part in parts}
    bars = axes.barh(list(means), [size / 1000 for size in means.values()], color="slategray")
    axes.bar_label(bars, fmt="{:,.1f}", padding=3)
    axes.set(xlabel="kB, mean of the runs", title=f"{sum(means.values()):,.0f} bytes")
    axes.margins(x=0.25)
    axes.invert_yaxis()


def plot_runs(folders: Sequence[RunFolder], out: Path) -> None:
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    kind, kinds = out.suffix.lower().lstrip("."), figure.canvas.get_supported_filetypes()
    if kind not in kinds:
        raise BeseError(f"--out {out}: end the name in .png, .svg or .pdf.")
    grid = figure.add_gridspec(2, 3)
    histories = [folder.saved_metrics() for folder in folders]
    for top, (curve, label) in enumerate(CURVES.items()):
        for left, (along, along_label) in enumerate(ALONG.items()):
            axes = figure.add_subplot(grid[top, left])
            axes.set(xlabel=along_label, ylabel=label)
            axes.grid(alpha=0.3)
            for index, history in enumerate(histories):
                try:
                    points = [(row[along], row[curve]) for row in history if curve in row]
                except KeyError as error:
                    raise BeseError(f"{folders[index].metrics}: a row has no {error}.") from None
                # The first ten steps are all logged, and would flatten the rest of a long run.
                points = points[10:] if curve != "val_bpb" and len(points) > 20 else points
                marker = "o" if len(points) < 20 else ""
                axes.plot(*zip(*points, strict=True), color=f"C{index}", marker=marker, ms=4)
    draw_bytes(figure.add_subplot(grid[:, 2]), folders)

    names = [
        f"{folder.path.resolve().parent.name}/{folder.path.resolve().name}"
        + " (lossy)" * any(row.get("lossless") is False for row in history)
        for folder, history in zip(folders, histories, strict=True)
    ]
    handles = [Line2D([], [], color=f"C{index}") for index in range(len(names))]
    legend = figure.legend(handles, [""] * len(names), loc="outside upper center", ncols=4)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)  # set late: a legend hides names that start with _
    with atomic_output(out) as file:
        figure.savefig(file, format=kind, dpi=90)
