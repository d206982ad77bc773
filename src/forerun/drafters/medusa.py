"""Medusa heads (Cai et al. 2024): guesses at several tokens from the target's last hidden state.

The target picks a token from a hidden state. From the same state, head k guesses the token k + 1
places after that one. No head sees another's guess, so each may follow any guess of the one before.
"""

import heapq
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forerun import _kernels
from forerun._kernels import Matrix
from forerun.arrays import Floats
from forerun.backends.interface import Model
from forerun.backends.native.matrix import multiply, pack
from forerun.checkpoint.folder import FolderCheckpoint
from forerun.checkpoint.layout import HEADS_FILE
from forerun.checkpoint.safetensors import read_safetensors
from forerun.checkpoint.weights import BLOCKS, Weights
from forerun.drafters.interface import Answer, Ask, Context, Drafter, DraftState, Footprint
from forerun.errors import ForerunError
from forerun.sampling.guess import Guess

FORMAT_VERSION = 1
MAX_NODES = 32

_TENSOR_NAME = re.compile(r"(\d{1,3})\.(\d{1,3})\.(linear\.weight|linear\.bias|weight)")
_PROBE_SIZE = 128
# The most that holding an output layer at each dtype moves the probe, as a share of its length.
# A quantised GGUF file may hold its output layer in any type, so it is allowed as much as q4.
_PROBE_ERROR = dict.fromkeys(("q4", *BLOCKS), 0.25) | {
    "f32": 0.005,
    "f16": 0.005,
    "bf16": 0.01,
    "q8": 0.02,
}

Ranking = Sequence[tuple[int, float]]  # (token, probability), likeliest first


@dataclass(frozen=True)
class Head:
    blocks: Sequence[tuple[Matrix, Floats]] = ()  # each is x + SiLU(Wx + b)
    output: Matrix | None = None  # None shares the target's output layer

    @property
    def nbytes(self) -> int:
        blocks = sum(weight.nbytes for weight, _ in self.blocks)
        return blocks + (self.output.nbytes if self.output else 0)


class _MedusaState(DraftState):
    @property
    def can_guess(self) -> bool:
        return self.context.hidden is not None


class Medusa(Drafter[DraftState]):
    name = "medusa"
    needs_hidden = True

    def __init__(self, heads: Sequence[Head], target: Model, threads: int) -> None:
        self.heads = heads
        self._target = target
        self._threads = threads
        self.footprint = Footprint(own_bytes=sum(head.nbytes for head in heads))

    def open(self, context: Context, earlier: DraftState | None = None) -> DraftState:
        return _MedusaState(context)

    def propose(self, asks: Sequence[Ask[DraftState]]) -> list[Answer]:
        answers: list[Answer] = [{(): []} for _ in asks]
        states = {
            index: ask.state.context.hidden
            for index, ask in enumerate(asks)
            if ask.state.context.hidden is not None and ask.depth > 0
        }
        if states:
            depth = max(asks[index].depth for index in states)
            logits = self.logits(np.stack(list(states.values())), depth)
            for row, index in enumerate(states):
                ask = asks[index]
                # Alternatives cost the heads nothing, so if any are welcome, the policy gets all.
                width = MAX_NODES if ask.width > 1 else 1
                answers[index][()] = guess_tree(logits[: ask.depth, row], width, MAX_NODES)
        return answers

    def logits(self, hidden: Floats, depth: int) -> Floats:
        """Run the first `depth` heads: (rows, hidden_size) -> (heads, rows, vocab_size)."""
        heads = self.heads[:depth]
        states = [self._run_blocks(head, hidden) for head in heads]
        outputs = [head.output for head in heads if head.output is not None]
        if outputs:
            pairs = zip(outputs, states, strict=True)
            return np.stack([multiply(output, x, self._threads) for output, x in pairs])
        # One call for all heads, so that the shared matrix is read once.
        return self._target.project(np.concatenate(states)).reshape(len(heads), len(hidden), -1)

    def _run_blocks(self, head: Head, x: Floats) -> Floats:
        for weight, bias in head.blocks:
            z = multiply(weight, x, self._threads) + bias
            with np.errstate(all="ignore"):  # whatever overflows only spoils a guess
                x = x + z / (1 + np.exp(-z))
        return x


def guess_tree(logits: Floats, width: int, size: int) -> list[Guess]:
    """The `size` likeliest paths through the heads' choices, from (heads, vocab_size) logits."""
    rankings: list[Ranking] = []
    for row in logits:
        if not np.isfinite(row.max()):
            break
        tokens, shares = _kernels.top(_kernels.softmax(row, 1.0), min(width, size, len(row)))
        rankings.append([(int(t), float(share)) for t, share in zip(tokens, shares, strict=True)])

    roots: list[Guess] = []
    # (-chance of the path, a unique tie-break, chance of its parent, depth, rank, its siblings)
    frontier: list[tuple[float, int, float, int, int, list[Guess]]] = []

    def offer(order: int, reach: float, depth: int, rank: int, siblings: list[Guess]) -> None:
        if depth < len(rankings) and rank < len(rankings[depth]):
            chance = reach * rankings[depth][rank][1]
            heapq.heappush(frontier, (-chance, order, reach, depth, rank, siblings))

    offer(-1, 1.0, 0, 0, roots)
    for taken in range(size):
        if not frontier:
            break
        minus_chance, _, reach, depth, rank, siblings = heapq.heappop(frontier)
        children: list[Guess] = []
        siblings.append(Guess(*rankings[depth][rank], children=children))
        offer(2 * taken, -minus_chance, depth + 1, 0, children)
        offer(2 * taken + 1, reach, depth, rank + 1, siblings)
    return roots


def load_medusa(checkpoint: FolderCheckpoint, target: Model, threads: int) -> Medusa:
    """Read heads in the published layout. They are counted from the tensors, not the config."""
    version = checkpoint.config.get("forerun_format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ForerunError(
            f"the heads in {checkpoint.name} have format {version!r}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade Forerun"
        )
    _check_target(checkpoint, target)
    weights = read_safetensors([checkpoint.fetch(HEADS_FILE)])
    num_heads, num_layers, own_output = _layout(weights, checkpoint.name)
    size, vocab_size = target.info.hidden_size, target.info.vocab_size

    def read(name: str, *shape: int) -> Floats:
        if name in weights and tuple(weights[name].shape) != shape:
            raise _another_target(checkpoint, target, "of another size")
        return weights.require(name, shape).read()

    def block(prefix: str) -> tuple[Matrix, Floats]:
        weight = read(f"{prefix}.weight", size, size)
        return pack(weight, weights[f"{prefix}.weight"].dtype), read(f"{prefix}.bias", size)

    heads = []
    for head in range(num_heads):
        blocks = [block(f"{head}.{layer}.linear") for layer in range(num_layers)]
        output = None
        if own_output:  # reading these is most of a draft's cost, and q8 hardly moves a guess
            values = read(f"{head}.{num_layers}.weight", vocab_size, size)
            output = pack(values, "q8" if size % 32 == 0 else "bf16")
        heads.append(Head(blocks, output))
    return Medusa(heads, target, threads)


def describe_target(target: Model) -> dict[str, Any]:
    """The entries of config.json by which heads know their target, at any dtype or path."""
    name = target.info.name
    return {
        "forerun_format_version": FORMAT_VERSION,
        "base_model_name_or_path": _local_path(name) or name,
        "forerun_target_probe": {"dtype": target.info.dtype, "logits": _probe(target).tolist()},
    }


def _layout(weights: Weights, name: str) -> tuple[int, int, bool]:
    """The number of heads, the blocks in each, and whether each has its own output matrix."""
    matches = [match for key in weights if (match := _TENSOR_NAME.fullmatch(key))]
    num_layers = max((int(m[2]) + 1 for m in matches if m[3] != "weight"), default=0)
    outputs = [m for m in matches if m[3] == "weight"]
    if not matches or len(matches) < len(weights) or any(int(m[2]) != num_layers for m in outputs):
        raise ForerunError(
            f"{HEADS_FILE} in {name} is not in Medusa's layout: it must hold only "
            "{head}.{layer}.linear.weight and .bias, and optionally {head}.{num_layers}.weight"
        )
    return max(int(m[1]) for m in matches) + 1, num_layers, bool(outputs)


def _probe(target: Model) -> Floats:
    """Some logits for a fixed state of signs: a signature of the output layer."""
    info = target.info
    signs = [1 if i * i % 65537 % 11 % 2 else -1 for i in range(info.hidden_size)]
    logits: Floats = target.project(np.array([signs], np.float32))[0]
    return logits[:: max(1, info.vocab_size // _PROBE_SIZE)][:_PROBE_SIZE]


def _check_target(checkpoint: FolderCheckpoint, target: Model) -> None:
    trained_for = checkpoint.config.get("base_model_name_or_path")
    name = target.info.name
    renamed = isinstance(trained_for, str) and _stem(trained_for) not in ("", _stem(name))
    probe = checkpoint.config.get("forerun_target_probe")
    if probe is not None:
        if not _probe_matches(probe, target, checkpoint.name):
            raise _another_target(checkpoint, target, "with other weights")
        # The weights agree, and a folder or file may be called anything.
        renamed = renamed and not os.path.isabs(str(trained_for)) and not _local_path(name)
    if renamed:
        raise ForerunError(
            f"the heads in {checkpoint.name} were trained for {trained_for}, not {name}; use that "
            "model or, if it is the same one, correct base_model_name_or_path in their config.json"
        )


def _probe_matches(probe: Mapping[str, Any], target: Model, name: str) -> bool:
    try:
        recorded = np.array(probe["logits"], np.float32)
        allowed = _PROBE_ERROR[probe["dtype"]] + _PROBE_ERROR[target.info.dtype]
    except (KeyError, TypeError, ValueError):
        raise ForerunError(
            f"forerun_target_probe in the config.json of {name} is damaged; restore or remove it"
        ) from None
    actual = _probe(target)
    return recorded.shape == actual.shape and bool(
        np.linalg.norm(actual - recorded) <= allowed * np.linalg.norm(recorded)
    )


def _local_path(name: str) -> str | None:
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else None


def _stem(name: str) -> str:
    """A model's own name, without the owner or folder, also from a path into the hub's cache."""
    if cached := re.search(r"models--[^/]+?--([^/]+)/snapshots/", name):
        return cached[1].casefold()
    own = os.path.basename(_local_path(name) or name.rstrip("/")).casefold()
    return re.sub(r"(-gguf)?:.*", "", own)  # of OWNER/NAME-GGUF:QUANT


def _another_target(checkpoint: FolderCheckpoint, target: Model, difference: str) -> ForerunError:
    trained_for = checkpoint.config.get("base_model_name_or_path") or "an unnamed model"
    return ForerunError(
        f"the heads in {checkpoint.name} were trained for {trained_for}, and {target.info.name} is "
        f"a model {difference}; use their own target, or make heads with `forerun train medusa`"
    )
