"""From a command's flags to a run's config, folder and data."""

from pathlib import Path

import bese
from bese.data.dataset import Dataset, confirm_dataset
from model.config import Config
from model.recipes import find_config, load_config
from model.settings import Settings, apply_settings
from model.train.demo import prepare_demo
from model.train.folder import RunFolder, choose_folder
from model.train.startup import open_training_data


def resolve_run(
    name: str | None, settings: Settings, out: Path | None, resume: bool
) -> tuple[Config, Path]:
    """The config and the folder. A resumed run that names no config takes its folder's."""
    path = find_config(name, settings)
    seed = settings.get("train.seed")
    seed = load_config(path, {}).train.seed if seed is None else seed
    folder = RunFolder(choose_folder(out, path.stem, seed, resume))
    if resume and name is None and folder.config.exists():
        path = folder.config
    return load_config(path, settings), folder.path


def foresee_data(config: Config) -> tuple[Config, bytes]:
    """The config with its vocabulary filled in, and the tokenizer. No shards are made."""
    if config.data.path:
        config, data = open_training_data(config, Path(config.data.path))
        return config, data.tokenizer
    tokenizer = bese.load(config.data.tokenizer or config.data.stand_in)
    size = config.model.vocab_size or tokenizer.vocab_size
    filled = {"model.vocab_size": size, "model.bos_id": tokenizer.bos_id}
    return apply_settings(config, filled), tokenizer.to_bytes()


def open_run_data(config: Config, scratch: Path) -> tuple[Config, Dataset]:
    named = config.data.path
    folder = Path(named) if named else prepare_demo(config.data, scratch)
    config, data = open_training_data(config, folder)
    return config, confirm_dataset(data)
