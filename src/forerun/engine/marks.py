"""Where a request's caches save their state, so that later requests can start from there.

Recurrent and sliding layers cannot go back to just any length. And a chat's next turn seldom
extends this one exactly, since templates rewrite the start of a reply and drop its reasoning.
A state is saved as its token is committed, so it costs no extra pass.
"""

from typing import NamedTuple

from forerun.engine.task import Task

PAGE_TOKENS = 64  # within a message, a prefix is reused in steps of this many
MAX_SAVED = 3  # states for one request. Some of its marks always coincide, or matter little
_LONGEST_HEADER = 64  # tokens between the end of the last message and the reply
_USUAL_HEADER = 8  # where no token shows that end; it also covers a raw prompt's last word
_WORTH_SAVING = 32  # tokens that a state must spare others from reading


class Marks(NamedTuple):
    """Lengths, the most useful first. 0 stands for none."""

    turn: int = 0  # the end of the prompt's last message
    shared: int = 0  # of what other conversations have too, such as a system prompt
    question: int = 0  # the end of the user's last message, before any calls and their results
    start: int = 0  # of this request's own part, should its last message be edited

    def lengths(self, most: int) -> list[int]:
        return [length for length in dict.fromkeys(self) if length][:most]


def place_marks(request: Task, earlier: Marks, reused: int, shared: int) -> Marks:
    """The request starts from `reused` tokens of a prefix with the marks `earlier`.

    `shared` is the most that it has in common with any known text, whether reachable or not.
    """
    prompt = request.prompt_ids
    by_user = request.by_user
    ends = [end for end in request.message_ends if end < len(prompt)] if by_user else []
    has_header = ends and len(prompt) - ends[-1] <= _LONGEST_HEADER
    before_header = max(0, len(prompt) - _USUAL_HEADER)
    turn = ends[-1] if has_header else before_header - before_header % PAGE_TOKENS
    kept = Marks(*(length if length <= reused else 0 for length in earlier))
    common = shared if reused + _WORTH_SAVING <= shared < turn else kept.shared
    start = reused if reused + _USUAL_HEADER < turn else kept.start
    if len(ends) > 1:
        # Templates add messages of their own, such as for tools, so `by_user` does not count them.
        is_first_turn = sum(by_user) == 1 and by_user[-1]
        before_user = ends[-2] if is_first_turn else ends[0]
        if before_user >= _WORTH_SAVING:
            common = common or before_user
            start = max(start, before_user) if is_first_turn else start
    question = turn if by_user and by_user[-1] else kept.question
    return Marks(
        turn=turn,
        shared=common,
        question=question if by_user else len(prompt) - 1,  # for the same raw prompt again
        start=start,
    )
