"""The progress bar of a run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Takes the stage's name, the share of it that is done if that is known, and a few words on it.
ShowProgress = Callable[[str, float | None, str], None]


@contextmanager
def progress_bar(wanted: bool) -> Iterator[ShowProgress]:
    """A bar on standard error, if it is wanted and that is a terminal."""
    if not wanted:
        yield lambda stage, share, detail: None
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    bar = progress.Progress(
        progress.TextColumn("{task.description:10}", markup=False),
        progress.BarColumn(20),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )

    def show(stage: str, share: float | None, detail: str) -> None:
        if not bar.tasks or bar.tasks[0].description != stage:
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(stage, total=None, detail=detail)
        total = None if share is None else 1
        bar.update(bar.task_ids[0], total=total, completed=share or 0, detail=detail)

    with bar:
        yield show
