"""The same engine and HTTP application as replicas of a Ray Serve deployment."""

import logging
import math
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, ValidationError, create_model
from starlette.applications import Starlette

from forerun.declared import Declared, declarations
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
_NOT_ARGUMENTS = ("threads", "host", "port", "raw")  # `raw` is a request's; the rest are Ray's
# Where a field's own type is not what a config can mean.
_TYPES = {
    "model": str,
    "draft": str | list[str],
    "gamma": int | Literal["auto"],
    "cors_origin": Annotated[
        list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
    ],
}


class _Replica:
    def __init__(self, settings: Settings, defaults: Options, access: Access) -> None:
        import ray

        self._access = access = replace(access)  # without a key, it looks for one on this node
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
        self._runtime = load_runtime(replace(access.sharing(settings), threads=threads))
        self._service = Service(self._runtime, alias=access.alias, defaults=defaults)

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


def _read(args: Mapping[str, Any]) -> tuple[Settings, Options, Access]:
    """The arguments are the flags of `forerun serve`."""
    if "threads" in args:
        raise ForerunError("a replica's threads are its CPUs; set ray_actor_options.num_cpus")
    flags = {
        (declared.spelling or field.name).partition("/")[0].lstrip("-").replace("-", "_"): field
        for kind in (Settings, Options, Access)
        for field, declared in declarations(kind)
        if declared.flag is not None and field.name not in _NOT_ARGUMENTS
    }
    # `serve run` passes its arguments as strings, which pydantic turns into the declared types.
    types: Any = {flag: (_TYPES.get(f.name, f.type), f.default) for flag, f in flags.items()}
    model = create_model("Args", __config__=ConfigDict(extra="forbid"), **types)
    try:
        given = model.model_validate({name.replace("-", "_"): v for name, v in args.items()})
    except ValidationError as error:
        first = error.errors()[0]
        raise ForerunError(
            f"argument {first['loc'][0]} is not valid: {first['msg']}; "
            f"the arguments are {', '.join(model.model_fields)}"
        ) from None

    def values(kind: type[Declared]) -> dict[str, Any]:
        return {
            field.name: getattr(given, flag)
            for flag, field in flags.items()
            if field in fields(kind)
        }

    settings = Settings(**values(Settings))
    if settings.chat_template is not None:  # a file, where `build` runs
        settings = replace(settings, chat_template=read_text(settings.chat_template))
    return settings, Options(**values(Options)), Access(**values(Access))


def _wants_any_gpu(settings: Settings) -> bool:
    """Ray shows a replica the GPU reserved for it as cuda:0. Another index is the user's choice."""
    return settings.device in ("cuda", "cuda:0")
