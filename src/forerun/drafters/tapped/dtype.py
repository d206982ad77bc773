"""What `--draft-dtype auto` means for a drafter that reads the target's states."""

from forerun.backends.interface import ModelInfo

CACHED_PARAMETERS = 4e6  # a draft this small is read from the processor's cache in any dtype
# Of the target's bytes. With so few layers q4 costs fewer guesses than it does a whole model.
_Q4_FROM = 0.02


def fastest_dtype(parameters: int, target: ModelInfo) -> str:
    """For a drafter that reads so many weights in a step. "auto" keeps them as they are stored."""
    if parameters < CACHED_PARAMETERS:
        return "auto"
    return "q4" if parameters > _Q4_FROM * target.pass_bytes() else "q8"
