"""Config files: finding one, following its `base`, and working out its derived settings."""

import math
import re
from pathlib import Path

from bese.errors import BeseError
from bese.files import read_text_file
from model.config import Config
from model.settings import BASE, Settings, default_settings, override, parse_config

# A wheel carries the configs inside the package. A checkout keeps them beside it.
PACKAGED = Path(__file__).parent / "configs"
CONFIG_FOLDER = PACKAGED if PACKAGED.is_dir() else Path(__file__).parents[1] / "configs"
FORMULA = re.compile(r"(layers|width|heads|kv_heads|seq_len)(?: *([*/]) *(\d{1,9}(?:\.\d+)?))?")


def find_config(name: str | None, settings: Settings) -> Path:
    """By default `bese` if data is named, else `demo`."""
    return locate(name or ("bese" if settings.get("data.path") else "demo"), Path(), "--config")


def locate(name: str, folder: Path, source: str) -> Path:
    """A shipped config by its name, or else a file."""
    shipped = {path.stem: path for path in sorted(CONFIG_FOLDER.glob("*.toml"))}
    if name not in shipped and not (folder / name).is_file():
        raise BeseError(
            f"{source} {name}: there is no such file. Name a TOML file, or one of "
            f"{', '.join(shipped)}."
        )
    return shipped.get(name, folder / name)


def read_config(path: Path, builders: tuple[Path, ...] = ()) -> Settings:
    """The file's settings over those of its base. `builders` are the files that build on it."""
    if path.resolve() in builders:
        raise BeseError(f"{path} builds on itself. Give it another base.")
    settings = parse_config(read_text_file(path), str(path))
    if BASE not in settings:
        return settings
    base = locate(str(settings.pop(BASE)), path.parent, f"{path}: base")
    return read_config(base, (*builders, path.resolve())) | settings


def load_config(path: Path, asked: Settings, added: Settings | None = None) -> Config:
    """`added` is as if the file had it. Formulas come last, so that they follow what is `asked`."""
    settings = read_config(path) | (added or {})
    known = default_settings() | settings | asked
    counts = [k for k, v in default_settings().items() if type(v) is int]
    for key in 2 * [key for key in counts if key not in asked]:  # one may rest on a later one
        if formula := FORMULA.fullmatch(str(known[key])):
            name, operator, number = formula.groups()
            if type(whole := known[f"model.{name}"]) is int:
                settings[key] = known[key] = derive(whole, operator, number)
    return override(settings, asked)


def derive(whole: int, operator: str | None, number: str | None) -> int:
    """`x * share` is rounded. `x / size` counts equal parts of x, each of about that size."""
    if not 0 < whole <= 2**20:
        return whole  # which Config refuses
    factor = float(number or 1)
    if operator != "/":
        return round(whole * factor)
    counts = [count for count in range(1, whole + 1) if whole % count == 0]
    return min(counts, key=lambda count: abs(math.log(whole / count / max(1, factor))))
