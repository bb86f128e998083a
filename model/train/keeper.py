"""Writing a run's checkpoint, model file and result, so that a full disk costs no training."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

from bese.errors import BeseError, cause_of
from bese.files import write_atomic
from model.train.folder import RunFolder
from model.train.runlog import RunLog

SPARE_PLACES = (None, "/dev/shm")  # None is the folder for temporary files


def sentence(error: BeseError | OSError) -> str:
    return cause_of(error).removesuffix(".") + "."


class Keeper:
    """Works on rank 0. What does not fit in the run's folder waits in a spare place."""

    def __init__(self, folder: RunFolder, log: RunLog) -> None:
        self.folder, self.log = folder, log
        self.saved_step = 0  # of the checkpoint in the folder; 0 if there is none
        self.unsaved = b""  # a later checkpoint, which the folder did not take
        self.spares: dict[Path, Path] = {}  # by the place where each belongs

    def write(self, path: Path, content: bytes) -> None:
        """An outdated checkpoint gives way, but only if that makes the room that is missing."""
        older = self.folder.checkpoint
        try:
            write_atomic(path, content)
        except BeseError:
            taken = 512 * older.stat().st_blocks if self.unsaved and older.is_file() else 0
            if not 0 < len(content) - shutil.disk_usage(self.folder.path).free <= taken:
                raise
            older.unlink()
            self.saved_step = 0
            write_atomic(path, content)

    def set_aside(self, path: Path, content: bytes) -> bool:
        for place in SPARE_PLACES:
            with suppress(OSError):
                spare = Path(mkdtemp(prefix="bese-", dir=place), path.name)
                try:
                    write_atomic(spare, content)
                except BeseError:
                    spare.parent.rmdir()
                    continue
                self.spares[path] = spare
                self.log.line(f"warning: {path.name} waits for room in {spare}")
                return True
        return False

    def drop_spare(self, path: Path) -> None:
        shutil.rmtree(self.spares.pop(path).parent, ignore_errors=True)

    def put(self, path: Path, content: bytes) -> Path:
        """Write `path` or a spare, and return which."""
        try:
            self.write(path, content)
        except (BeseError, OSError):
            if not self.set_aside(path, content):
                raise
        return self.spares.get(path, path)

    def save(self, checkpoint: bytes, step: int) -> None:
        self.unsaved = checkpoint
        try:
            self.write(self.folder.checkpoint, checkpoint)
            self.saved_step, self.unsaved = step, b""
        except (BeseError, OSError) as error:
            self.log.line(f"warning: step {step} has no checkpoint: {sentence(error)}")

    def secure(self) -> bool:
        """After the last step. True if some file then holds its checkpoint."""
        return not self.unsaved or self.set_aside(self.folder.checkpoint, self.unsaved)

    def advice(self, if_saved: str) -> str:
        """What --resume does now. `if_saved` says it for a folder with the last checkpoint."""
        if not self.unsaved:
            return if_saved
        if spare := self.spares.get(self.folder.checkpoint):
            return f"Make room, move {spare} into {self.folder.path}, and add --resume to go on."
        start = f"goes on from step {self.saved_step}" if self.saved_step else "starts again"
        return f"No checkpoint holds the last step, so --resume {start}."

    def how_to_score_again(self) -> str:
        again = "--resume with cheaper eval settings scores it again"
        if not (self.unsaved or self.saved_step):
            return "`bese-lm export` with cheaper eval settings scores it again."
        if not self.unsaved:
            return f"The checkpoint is kept: {again}."
        if spare := self.spares.get(self.folder.checkpoint):
            return f"Once {spare} is moved into {self.folder.path}, {again}."
        return "There is no checkpoint to score again."

    @contextmanager
    def after_training(self) -> Iterator[None]:
        """An error in the block also says what is left of the training."""
        try:
            yield
        except (BeseError, OSError) as error:
            folder = self.folder
            kept = folder.weights if folder.weights.exists() else folder.checkpoint
            safe = f"The trained weights are safe in {kept}"
            advice = self.advice(f"{safe}: add --resume to export them again.")
            raise BeseError(f"{sentence(error)} {advice}") from error

    def finish(self, result: bytes, weights: bytes, keep_checkpoint: bool) -> None:
        """The weights take what room is left, so they never keep a run from finishing."""
        with self.after_training():
            self.put_result(result)
        waiting = self.spares.keys() - {self.folder.checkpoint}
        kept = not waiting and self.keep(weights)
        self.drop_checkpoint(keep_checkpoint)
        try:
            self.bring_home()
        finally:
            if not (kept or self.keep(weights) or self.set_aside(self.folder.weights, weights)):
                self.log.line(f"warning: there is no room to keep {self.folder.weights.name}")

    def keep(self, weights: bytes) -> bool:
        with suppress(BeseError, OSError):
            write_atomic(self.folder.weights, weights)
            return True
        return False

    def put_result(self, result: bytes) -> None:
        """result.json enters the folder last, after the model file and the whole logs."""
        folder, checkpoint = self.folder, self.folder.checkpoint
        for path in self.log.flush():
            self.put(path, self.log.whole(path))
            self.log.unwritten[path].clear()
        if not self.spares.keys() - {checkpoint}:
            self.put(folder.result, result)
        elif not self.set_aside(folder.result, result):
            raise BeseError(f"there is no room for {folder.result}.")

    def drop_checkpoint(self, wanted: bool) -> None:
        """The finished run is on some disk, so its checkpoint's room is free to use."""
        checkpoint = self.folder.checkpoint
        if checkpoint.is_file() and (self.unsaved or not wanted):
            checkpoint.unlink()
        if checkpoint in self.spares and not wanted:
            self.drop_spare(checkpoint)

    def bring_home(self) -> None:
        """Move what waits into the folder."""
        for path in [path for path in self.spares if path != self.folder.checkpoint]:
            try:
                write_atomic(path, self.spares[path].read_bytes())
            except (BeseError, OSError):
                raise BeseError(
                    f"the run is finished, but {path} cannot be written. Make room, and move "
                    f"{' '.join(map(str, self.spares.values()))} into {self.folder.path}."
                ) from None
            self.drop_spare(path)
