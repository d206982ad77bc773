"""The options of `forerun train`."""

from dataclasses import MISSING, dataclass
from functools import partial
from pathlib import Path

from forerun.declared import Bounds, Declared, one_of, option, whole

_DATA = Path("forerun-replies")
INVENTING_MINUTES = 60
_LANGUAGES = Bounds(
    lambda names: all(name.strip() and name.isprintable() and len(name) <= 40 for name in names),
    "a language's name, such as Japanese",
)


def _positive(most: float) -> Bounds:
    return Bounds(lambda value: 0 < value <= most, f"above 0 and at most {most:,}")


_epochs = partial(option, "The most passes over the replies.", whole(1, 1000), "N")
_learning_rate = partial(option, "The peak learning rate.", _positive(1), "RATE")


@dataclass(frozen=True, kw_only=True)
class Recipe(Declared):
    prompts: Path | None = option(
        f"A file of prompts like those to be served. Without one, the target invents them, and "
        f"the budget is {INVENTING_MINUTES} minutes by default.",
        flag="FILE",
    )
    language: tuple[str, ...] = option(
        "Have most prompts invented in this language.", _LANGUAGES, "NAME", ()
    )
    out: Path = option("Where to write the drafter.", None, "FOLDER", MISSING)
    data: Path = option("Where the target's replies are kept for reuse.", None, "FOLDER", _DATA)
    minutes: float | None = option(
        "A time budget for the whole command. A very small one is overrun.", _positive(10**9), "M"
    )
    holdout: float = option("The share of prompts kept for the report.", _positive(0.5), "X", 0.1)
    epochs: int  # each method has its own default for these two, chosen on SmolLM2
    learning_rate: float


@dataclass(frozen=True, kw_only=True)
class DistillRecipe(Recipe):
    epochs: int = _epochs(2)
    learning_rate: float = _learning_rate(1e-4)
    draft: str = option(
        "The model to start from. auto is the target's small sibling, or else the general draft.",
        None,
        "ID|FOLDER",
        "auto",
    )
    loss: str = option("KL divergence or total variation.", one_of("kl", "tv"), "kl|tv", "kl")


@dataclass(frozen=True, kw_only=True)
class MedusaRecipe(Recipe):
    epochs: int = _epochs(6)
    learning_rate: float = _learning_rate(2e-3)
    heads: int = option("How many tokens ahead to guess.", whole(1, 10), "N", 3)
