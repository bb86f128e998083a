"""Shards to a model file, its score and a submission."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from model.api.fitting import FitResult, fit
    from model.api.loaded import LanguageModel, load
    from model.api.scores import TextScore

__all__ = ["FitResult", "LanguageModel", "TextScore", "fit", "load"]


def __getattr__(name: str) -> object:
    # Every command and packed script imports this package, and should not pay for these.
    if name in ("FitResult", "fit"):
        from model.api import fitting

        return getattr(fitting, name)
    if name in __all__:
        from model.api import loaded

        return getattr(loaded, name)
    raise AttributeError(f"module 'model' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
