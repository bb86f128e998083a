"""train_gpt.py, but each rank also notes a digest of its replica after every step."""

import hashlib
import os
from pathlib import Path

from model.cli import train_main
from model.train.trainer import Trainer

real_step = Trainer.step


def step(trainer, *arguments):
    loss = real_step(trainer, *arguments)
    state = b"".join(tensor.numpy().tobytes() for tensor in trainer.state().values())
    with Path(os.environ["DIGESTS"], f"rank{trainer.world.rank}").open("a") as file:
        print(hashlib.sha256(state).hexdigest(), file=file)
    return loss


if __name__ == "__main__":
    Trainer.step = step
    train_main()
