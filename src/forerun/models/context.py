"""How many tokens a model's positions reach. Both back ends follow this one rule."""

from forerun.models.fields import Fields
from forerun.models.rope import rope_settings, rope_type, trained_context

_LONGEST = 2**31 - 1


def context_limits(config: Fields, stated: int) -> tuple[int, int]:
    """The default context, and the most that may be asked for. `stated` is the config's own."""
    default = most = stated
    for rope in rope_settings(config):
        kind = rope_type(rope)
        if kind == "longrope":
            # Past this, LongRoPE changes the frequencies of all positions, earlier ones too. That
            # spoils cached keys, and would let one request in a batch change the text of another.
            trained = trained_context(config, rope, stated)
            return trained, trained
        if kind == "yarn":  # Qwen's instructions turn YaRN on without raising the stated context
            scaled = trained_context(config, rope, stated) * rope.number("factor", 1)
            default = max(default, int(scaled))
        if kind == "linear":  # some configs state the context before scaling, and some after
            most = max(most, int(stated * rope.number("factor")))
    return min(default, _LONGEST), min(max(default, most), _LONGEST)
