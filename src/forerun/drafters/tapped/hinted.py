"""A draft model that also reads what the target has just computed. Distillation makes it.

The state and the logits from which the target chose a token say something of the tokens after it:
where "a" won, "lighthouse" stood high too. So for a guess at depth d, for the first few d,

    logits = output_layer(state + state_weights[d] @ target_state + state_biases[d])
             + logit_weights[d] * target_logits

Nothing enters the draft's layers, so its cache is that of any draft model. Without those
terms it is an ordinary language model, and its folder is one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from forerun._kernels import Matrix
from forerun.arrays import Floats
from forerun.backends.interface import Output
from forerun.backends.native.matrix import multiply, pack
from forerun.backends.native.model import NativeModel
from forerun.checkpoint.filenames import HINTS_FILE
from forerun.checkpoint.interface import Checkpoint
from forerun.checkpoint.safetensors import read_safetensors
from forerun.drafters.interface import Answer, Ask, Context, Path
from forerun.drafters.model import ModelDrafter, ModelState
from forerun.drafters.tapped.published import Source
from forerun.drafters.tapped.shortlist import OutputLayer, Scores, Shortlist
from forerun.errors import ForerunError
from forerun.models.fields import Fields
from forerun.models.spec import FINAL
from forerun.textfile import damaged

CONFIG_KEY = "forerun_hints"  # in config.json
FORMAT_VERSION = 1
SCALE_TOKENS = 1024  # the target's logits count in units of the spread of so many first ones


def takes_hints(checkpoint: Checkpoint) -> bool:
    return CONFIG_KEY in checkpoint.config


class HintedState(ModelState):
    shortlist: Shortlist
    hints: tuple[Floats, Floats] | None = None  # the state and logits that gave the last token

    def scored(self, paths: Sequence[Path], output: Output) -> None:
        self._scored = paths, output, len(self.context.tokens)

    def receive(self, states: Floats) -> None:
        self._newest = states[-1]

    def commit(self) -> None:
        super().commit()
        paths, output, length = self._scored
        logits = output.row(paths.index(tuple(self.context.tokens[length:-1])))
        with np.errstate(all="ignore"):  # whatever overflows only spoils a guess
            state = self._newest / np.sqrt(np.square(self._newest).mean())
            self.hints = state, logits / logits[:SCALE_TOKENS].std()
        del self._scored, self._newest  # which hold the arrays of a whole pass

    def close(self) -> Self | None:
        del self.shortlist
        self.hints = None
        return super().close()


class HintedDrafter(ModelDrafter):
    taps = (FINAL,)
    state_type = HintedState

    def __init__(self, source: Source, model: NativeModel) -> None:
        checkpoint, info = source.checkpoint, model.info
        config = Fields(checkpoint.config, checkpoint.name).nested(CONFIG_KEY)
        if config.count("format_version") > FORMAT_VERSION:
            raise ForerunError(f"A later release made {checkpoint.name}. Upgrade Forerun.")
        width, depths = config.count("target_hidden_size"), config.count("depths")
        source.check_target(width, info.vocab_size)
        super().__init__("model", model.without_output_layer(), info.vocab_size)

        weights = read_safetensors([path := checkpoint.fetch(HINTS_FILE)])
        self._projections: list[Matrix] = [
            pack(weight, "q8")
            for weight in weights.require("state_weights", (depths, info.hidden_size, width)).read()
        ]
        self._biases = weights.require("state_biases", (depths, info.hidden_size)).read()
        self._logit_weights = weights.require("logit_weights", (depths,)).read()
        usual = np.unique(weights.integers("usual_tokens", config.count("usual_tokens")))
        if usual[0] < 0 or usual[-1] >= info.vocab_size:
            raise damaged(path, "names a token that the model lacks")

        self._threads, spec = source.threads, checkpoint.spec
        self._multiplier, self._softcap = spec.logit_multiplier, spec.logit_softcap
        ids = np.arange(info.vocab_size)
        self._output = OutputLayer([model], ids, source.threads, info.dtype, usual)
        step_bytes = self.model.info.pass_bytes() + self._output.step_bytes
        self.traits = replace(self.traits, step_bytes=step_bytes)
        self.footprint = replace(self.footprint, own_bytes=info.weight_bytes + self._output.nbytes)

    def open(self, context: Context, earlier: ModelState | None = None) -> ModelState:
        state = super().open(context, earlier)
        assert isinstance(state, HintedState)
        state.shortlist = Shortlist(context)
        return state

    def propose(self, asks: Sequence[Ask[HintedState]]) -> list[Answer]:  # type: ignore[override]
        answers: list[Answer] = [{path: [] for path in ask.paths} for ask in asks]
        if not (segments := [each for ask in asks if (each := ask.state.segment(ask.paths))]):
            return answers
        rows = self.model.forward(segments).logits  # the final states, from such a model
        places = [
            (ask, answer, path)
            for ask, answer in zip(asks, answers, strict=True)
            for path in filter(ask.state.has_room, ask.paths)
        ]
        hints = [self._hints(ask.state, len(path)) for ask, _, path in places]
        for row, hint in zip(rows, hints, strict=True):
            row += hint[0] if hint else 0
        scores = self._output.scores(rows, [ask.state.shortlist for ask, _, _ in places])
        for (ask, answer, path), (ids, logits), hint in zip(places, scores, hints, strict=True):
            logits *= self._multiplier
            if self._softcap:
                logits[:] = self._softcap * np.tanh(logits / self._softcap)
            if hint:
                logits += self._logit_weights[len(path)] * hint[1].take(ids)
            sampler = ask.state.context.sampler
            answer[path] = Scores(ids, logits).guesses(sampler, self._vocab_size, path, ask.width)
        return answers

    def describe(self) -> str:
        return f"{self.model.info.name} ({self.model.info.dtype}, with hints)"

    def _hints(self, state: HintedState, depth: int) -> tuple[Floats, Floats] | None:
        """What to add to the draft's state, and the target's logits."""
        if state.hints is None or depth >= len(self._projections):
            return None
        projected = multiply(self._projections[depth], state.hints[0][None], self._threads)[0]
        return projected + self._biases[depth], state.hints[1]
