"""What a draft model would write, as a tree of the target's tokens.

A guess is provisional until the text after it is known. If the draft writes "19" as "1" + "9" and
the target as one token, then "1" is guessed first, and the next step moves its weight to "19".
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from forerun.drafters.foreign.transcript import Continuation
from forerun.drafters.interface import Path
from forerun.tokenizer.spelling import Ids, Speller, shared_length, split_unfinished

LOOKBACK = 4  # tokens that are cut anew together with the text after them
_NEGLIGIBLE = 0.01  # of a place's weight: less is not worth spelling, or reporting
_WORTH_A_ROW = 0.1  # and less than this is not worth a row of the draft model
# The target chose a token and not a longer one, so text that would have merged with it is unlikely.
_RULED_OUT = 1e-3
_UNGUESSED = 1e-9  # the weight of a place that only another drafter guessed


class Lead(NamedTuple):
    """Draft tokens that end at a place, or inside the character after it."""

    ids: Ids
    unfinished: bytes
    weight: float
    given: int  # this many tokens of the place's path are taken as certain


@dataclass
class _Place:
    weight: float = 0.0  # the draft's probability of getting here
    ruled_out: float = 0.0  # the part of it that goes on in a way that the target would not
    children: dict[int, "_Place"] = field(default_factory=dict)
    leads: list[Lead] = field(default_factory=list)  # still to be continued


class GuessTree:
    def __init__(self, speller: Speller, known: Sequence[int]) -> None:
        """`speller` is the target's, and `known` are the last tokens before the root."""
        self._speller = speller
        self._known = tuple(known)
        self._root = _Place(1.0)
        self._changed: set[Path] = set()

    def has_guessed(self, path: Path) -> bool:
        """Whether the draft model got here by itself. If not, it has to be told the text."""
        return bool(path) and self._places(path)[-1].weight > _UNGUESSED

    def leads(self, path: Path) -> list[Lead]:
        place = self._places(path)[-1]
        least = _WORTH_A_ROW * (place.weight - place.ruled_out)
        return [lead for lead in place.leads if lead.weight >= least]

    def confidences(self, path: Path) -> dict[int, float]:
        """Of the tokens that follow a place, the likeliest first."""
        place = self._places(path)[-1]
        total = max(place.weight - place.ruled_out, sum(c.weight for c in place.children.values()))
        ranked = sorted(place.children.items(), key=lambda pair: -pair[1].weight)
        return {
            t: child.weight / total for t, child in ranked if child.weight > _NEGLIGIBLE * total
        }

    def take_changed(self) -> list[Path]:
        """The places whose confidences have changed since the last call, parents first."""
        changed, self._changed = sorted(self._changed), set()
        return changed

    def follow(self, path: Path, lead: Lead, ways: Iterable[Continuation]) -> None:
        """Share a lead's weight among its continuations."""
        self._places(path)[-1].leads.remove(lead)
        ways = [way._replace(data=lead.unfinished + way.data) for way in ways if way.data]
        self._spread(path, ways, lead.weight, lead.given)

    def start(self, path: Path, ways: Sequence[Continuation], others: float) -> None:
        """Put continuations under a place that is given. `others` is the share that they leave."""
        if not ways:
            return
        place = self._places(path)[-1]
        place.weight, place.leads = max(place.weight, _UNGUESSED), []
        scale = place.weight / (others + sum(way.share for way in ways))
        self._spread(path, sorted(ways, key=lambda way: -way.share), scale, len(path))

    def _spread(self, path: Path, ways: Iterable[Continuation], scale: float, given: int) -> None:
        """Add continuations, the likeliest first, whose weights are their shares times `scale`."""
        places, recent = self._places(path), self._recent(path)
        before = self._speller.join(recent)
        for way in ways:
            weight = scale * way.share
            if weight < _NEGLIGIBLE * (places[-1].weight - places[-1].ruled_out):
                break
            whole, unfinished = split_unfinished(before + way.data)
            if len(whole) <= len(before):
                if way.data:
                    places[-1].leads.append(Lead(way.ids, way.data, weight, given))
                continue
            tokens = self._spell(whole)
            kept = len(path) - len(recent) + (same := shared_length(recent, tokens))
            if kept < given:
                places[given].ruled_out += weight * (1 - _RULED_OUT)
                weight *= _RULED_OUT
                kept, same, tokens = len(path), 0, self._spell(whole[len(before) :])
            if tokens[same:]:
                for place in places[kept + 1 :]:
                    place.weight = max(0.0, place.weight - weight)  # despite rounding
                self._changed.update(path[:depth] for depth in range(kept, len(path)))
                self._grow(path[:kept], tokens[same:], Lead(way.ids, unfinished, weight, given))

    def _grow(self, path: Path, tokens: Ids, lead: Lead) -> None:
        new = (*path, *tokens)
        places = self._places(new)
        for depth in range(len(path), len(new)):
            places[depth + 1].weight += lead.weight
            self._changed.add(new[:depth])
        places[-1].leads.append(lead)

    def _places(self, path: Path) -> list[_Place]:
        """From the root to the path's end. Those that are new have no weight."""
        places = [self._root]
        for token in path:
            places.append(places[-1].children.get(token) or _Place())
            places[-2].children[token] = places[-1]
        return places

    def _recent(self, path: Path) -> Ids:
        """The last tokens, as far as the tokenizer would cut them so. A model may not have."""
        tokens = (*self._known, *path)[-LOOKBACK:]
        while tokens and tokens not in self._speller.readings(self._speller.join(tokens)):
            tokens = tokens[1:]
        return tokens

    def _spell(self, data: bytes) -> Ids:
        """No tokens, if the target's vocabulary lacks some of these bytes."""
        whole = (ids for ids in self._speller.readings(data) if self._speller.join(ids) == data)
        return next(whole, ())
