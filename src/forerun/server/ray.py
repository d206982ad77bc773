"""The same engine and HTTP application as replicas of a Ray Serve deployment."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, create_model
from starlette.applications import Starlette

from forerun.declared import declarations
from forerun.errors import ForerunError
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.server.access import KEY_VARIABLE, Access
from forerun.server.app import create_app
from forerun.server.service import Limits, Service
from forerun.settings import Settings
from forerun.textfile import read_text

__all__ = ["build"]

# Requests with one x-session-id header go to one replica, which has their prefix.
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_SPELLINGS = {"template_args": "template_arg", "reasoning_format": "reasoning"}
# Where a setting's own type takes more than a config can mean.
_TYPES = {"model": str, "draft": str | list[str], "gamma": int | Literal["auto"]}


class _OwnArgs(BaseModel):
    """The flags that only `forerun serve` has, but for host and port, which Ray decides."""

    model_config = ConfigDict(extra="forbid")

    share_replies: bool = False
    share_prefixes: bool = True
    api_key: str | None = None
    cors_origin: str | list[str] = []
    alias: str | None = None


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
    # `serve run` passes its arguments as strings, which pydantic turns into the declared types.
    declared: dict[str, Any] = {
        _SPELLINGS.get(field.name, field.name): (_TYPES.get(field.name, field.type), field.default)
        for kind in (Settings, Options)
        for field, declaration in declarations(kind)
        if declaration.flag is not None and field.name not in ("threads", "raw")
    }
    model = create_model("Args", __base__=_OwnArgs, **declared)
    try:
        given = model.model_validate({name.replace("-", "_"): v for name, v in args.items()})
    except ValidationError as error:
        first = error.errors()[0]
        raise ForerunError(
            f"argument {first['loc'][0]} is not valid: {first['msg']}; "
            f"the arguments are {', '.join(model.model_fields)}"
        ) from None

    def values(kind: type[Settings | Options]) -> dict[str, Any]:
        names = {field.name: _SPELLINGS.get(field.name, field.name) for field in fields(kind)}
        return {name: getattr(given, flag) for name, flag in names.items() if hasattr(given, flag)}

    settings = Settings(**values(Settings))
    if settings.chat_template is not None:  # a file, where `build` runs
        settings = replace(settings, chat_template=read_text(settings.chat_template))
    key = given.api_key if given.api_key is not None else os.environ.get(KEY_VARIABLE) or None
    origins = [given.cors_origin] if isinstance(given.cors_origin, str) else given.cors_origin
    return settings, Access(key, origins), given.alias, Options(**values(Options))


def _wants_any_gpu(settings: Settings) -> bool:
    """Ray shows a replica the GPU reserved for it as cuda:0. Another index is the user's choice."""
    return settings.device in ("cuda", "cuda:0")
