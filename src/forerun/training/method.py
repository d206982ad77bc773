"""What the pipeline asks of a way to train a drafter."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from forerun.runtime import Runtime
from forerun.training.evaluation import Drafts
from forerun.training.replies import Example

Replayer = Callable[[Sequence[Example]], Drafts]


class Method(Protocol):
    @property
    def recipe(self) -> dict[str, Any]:
        """Its name and choices, as JSON data. Read after `start`."""

    def start(self, runtime: Runtime) -> torch.nn.Module:
        """The untrained module. Keeps nothing of `runtime`, whose memory training may need.

        Called on (examples, step number), the module returns the loss. It takes any randomness
        from the step number, so that a resumed run repeats an unbroken one.
        """

    def batch_size(self, num_prompt: int, num_reply: int) -> float:
        """The share of a batch that such an example fills; 0 if it has nothing to teach."""

    def save(self, module: Any, folder: Path) -> None:
        """Write the trained module as a drafter."""

    def replayers(self, folder: Path, gamma: int) -> tuple[Replayer, Replayer]:
        """The drafter before training, and the one saved in `folder`, as the engine runs them."""
