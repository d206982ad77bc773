"""The server's own options, for what a request leaves out."""

from collections.abc import Mapping
from dataclasses import replace

from forerun.chat.template.prompter import EFFORT_VARIABLES
from forerun.requests.options import Options, Prompt
from forerun.runtime import Runtime
from forerun.sampling.params import SAMPLING_OPTIONS

_FOR_ANY = (*SAMPLING_OPTIONS, "max_tokens", "stop", "reasoning_format")


def with_defaults(options: Options, defaults: Options, prompt: Prompt) -> Options:
    given = {name: getattr(defaults, name) for name in _FOR_ANY if getattr(options, name) is None}
    if not options.raw:
        roles = {str(message.get("role")) for message in prompt if isinstance(message, Mapping)}
        if roles.isdisjoint(("system", "developer")):
            given["system"] = defaults.system
        # What the request says about reasoning goes before what the server does.
        overruled = EFFORT_VARIABLES if options.reasoning_effort else ()
        own = {k: v for k, v in (defaults.template_args or {}).items() if k not in overruled}
        given["template_args"] = {**own, **(options.template_args or {})}
    return replace(options, **given)


def check_defaults(defaults: Options, runtime: Runtime) -> None:
    """A bad one is refused now, and not with every request."""
    if defaults != Options():
        runtime.prepare("Hi", defaults)
