"""A copy of metrics.jsonl in Weights & Biases. Nothing that goes wrong there reaches the run."""

import os
import sys
from queue import SimpleQueue
from threading import Thread
from typing import Any

from bese.errors import first_line
from model.config import Config
from model.settings import flatten_config
from model.train.folder import RunFolder
from model.train.identity import recipe_digest
from model.train.runlog import Monitor

PATIENCE_SECONDS = 60


class WandbMonitor(Monitor):
    """All calls to wandb happen on a thread of their own, so even one that hangs costs nothing."""

    def __init__(self) -> None:
        self.rows: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        self.thread: Thread | None = None

    def start(self, folder: RunFolder, config: Config) -> None:
        for row in folder.saved_metrics():  # a resumed run is mirrored from its beginning
            self.rows.put(row)
        recipe = recipe_digest(folder.script.read_bytes(), flatten_config(config))[:8]
        options = {
            "project": os.environ.get("WANDB_PROJECT", "bese"),
            "group": os.environ.get("WANDB_RUN_GROUP", f"recipe-{recipe}"),
            "name": os.environ.get("WANDB_NAME", folder.path.resolve().name),
            "dir": os.environ.get("WANDB_DIR", str(folder.path)),
            "config": flatten_config(config),
        }
        self.thread = Thread(target=self.forward, args=(options,), daemon=True)
        self.thread.start()

    def forward(self, options: dict[str, Any]) -> None:
        try:
            import wandb

            settings = wandb.Settings(console="off", quiet=True, login_timeout=PATIENCE_SECONDS)
            run = wandb.init(settings=settings, **options)
            while (row := self.rows.get()) is not None:
                run.log(row, step=row["step"])
            run.finish()
        except Exception as error:
            print(
                f"warning: wandb failed, and the run goes on: {first_line(error)}", file=sys.stderr
            )

    def metrics(self, row: dict[str, Any]) -> None:
        self.rows.put(row)

    def close(self) -> None:
        self.rows.put(None)
        if self.thread:
            self.thread.join(PATIENCE_SECONDS)
