"""The same engine and HTTP application as replicas of a Ray Serve deployment."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.applications import Starlette

from forerun.errors import ForerunError
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.sampling.params import SAMPLING_OPTIONS
from forerun.server.access import KEY_VARIABLE, Access
from forerun.server.app import create_app
from forerun.server.limits import Limits
from forerun.server.protocol import Service
from forerun.settings import DEFAULT_MODEL, Settings
from forerun.textfile import read_text

__all__ = ["build"]

# Requests with one x-session-id header go to one replica, which has their prefix.
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


class _Args(BaseModel):
    """The flags of `forerun serve`, but for host, port and threads, which Ray decides."""

    model_config = ConfigDict(extra="forbid")

    model: str = DEFAULT_MODEL
    draft: str | list[str] = "auto"
    gamma: int | Literal["auto"] = "auto"
    dtype: str = "auto"
    draft_dtype: str = "auto"
    backend: str = "auto"
    device: str | None = None
    context: int | None = None
    memory: int | str | None = None
    trust_remote_code: bool = False
    share_replies: bool = False
    share_prefixes: bool = True
    api_key: str | None = None
    cors_origin: str | list[str] = []
    alias: str | None = None
    chat_template: str | None = None  # a file, where `build` runs
    reasoning: Literal["separate", "inline"] | None = None
    template_arg: dict[str, Any] | None = None


# These are arguments too, and `Options` checks them.
_DEFAULTS = (*SAMPLING_OPTIONS, "max_tokens", "stop", "system")
_OF_THE_SERVER = {
    *("draft", "api_key", "cors_origin", "alias"),
    *("chat_template", "reasoning", "template_arg"),
}


class _Replica:
    def __init__(
        self, settings: Settings, access: Access, alias: str | None, defaults: Options
    ) -> None:
        import ray

        if access.api_key is None:
            access = replace(access, api_key=os.environ.get(KEY_VARIABLE) or None)
        self._access = access
        log = logging.getLogger("forerun")  # into the replica's own log
        log.setLevel(logging.INFO)
        log.handlers, log.propagate = list(logging.getLogger("ray.serve").handlers), False
        if access.api_key is None:
            log.warning(
                "no API key is asked for; to require one, set %s on each node", KEY_VARIABLE
            )
        context: Any = ray.get_runtime_context()
        reserved = context.get_assigned_resources()
        # A config's ray_actor_options replace those of `build` whole, and with them its num_gpus.
        if _wants_any_gpu(settings) and not reserved.get("GPU"):
            log.warning(
                "no GPU is reserved, so all replicas on this node share cuda:0; "
                "set ray_actor_options.num_gpus"
            )
        threads = max(1, math.floor(reserved.get("CPU", 1)))
        self._runtime = load_runtime(replace(settings, threads=threads))
        self._service = Service(self._runtime, alias=alias, defaults=defaults)

    def __serve_build_asgi_app__(self) -> Starlette:
        return create_app(self._service, self._access)

    async def check_health(self) -> None:
        if self._runtime.failure:
            raise self._runtime.failure

    def __del__(self) -> None:
        if hasattr(self, "_runtime"):  # loading may have failed
            self._runtime.close()


def build(args: Mapping[str, Any]) -> Any:
    """The application for `serve run` and Serve config files. Its deployment is named Forerun."""
    settings, *others = _read(args)
    try:
        from ray import serve
    except ImportError:
        raise ForerunError('Ray Serve is missing; pip install ".[ray]" in the checkout') from None
    deployment = serve.deployment(
        name="Forerun",
        # Above our own limit, so that a full replica answers 429 and Ray holds nothing back.
        max_ongoing_requests=2 * Limits().queue,
        ray_actor_options={"num_gpus": 1} if _wants_any_gpu(settings) else {},
        graceful_shutdown_timeout_s=600,
        request_router_config={"request_router_class": _ROUTER},
    )
    return deployment(serve.ingress()(_Replica)).bind(settings, *others)


def _read(args: Mapping[str, Any]) -> tuple[Settings, Access, str | None, Options]:
    if "threads" in args:
        raise ForerunError("a replica's threads are its CPUs; set ray_actor_options.num_cpus")
    named = {name.replace("-", "_"): value for name, value in args.items()}
    defaults = {name: named.pop(name) for name in _DEFAULTS if name in named}
    if isinstance(biases := defaults.get("logit_bias"), Mapping):  # Ray passes its config as JSON
        defaults["logit_bias"] = {int(k) if str(k).isdecimal() else k: v for k, v in biases.items()}
    try:
        given = _Args.model_validate(named)
    except ValidationError as error:
        first = error.errors()[0]
        raise ForerunError(
            f"argument {first['loc'][0]} is not valid: {first['msg']}; "
            f"the arguments are {', '.join([*_Args.model_fields, *_DEFAULTS])}"
        ) from None
    flags = given.model_dump(exclude=_OF_THE_SERVER, exclude_none=True)
    key = given.api_key if given.api_key is not None else os.environ.get(KEY_VARIABLE) or None
    template = None if given.chat_template is None else read_text(Path(given.chat_template))
    return (
        Settings(draft=_many(given.draft), chat_template=template, **flags),
        Access(key, _many(given.cors_origin)),
        given.alias,
        Options(**defaults, template_args=given.template_arg, reasoning_format=given.reasoning),
    )


def _wants_any_gpu(settings: Settings) -> bool:
    """Ray shows a replica the GPU reserved for it as cuda:0. Another index is the user's choice."""
    return settings.device in ("cuda", "cuda:0")


def _many(value: str | list[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)
