"""Tells type checkers and editors that a function's `**keywords` are the fields of a dataclass.

The decorators change nothing at run time. They spare listing every option a second time.
"""

from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, Protocol, TypeVar

from forerun.requests.options import Prompt

_Fields = ParamSpec("_Fields")
_Result = TypeVar("_Result", covariant=True)


class _ForOne(Protocol[_Fields, _Result]):
    def __call__(
        self, prompt: Prompt, *args: _Fields.args, **options: _Fields.kwargs
    ) -> _Result: ...


class _ForMany(Protocol[_Fields, _Result]):
    def __call__(
        self, prompts: Iterable[Prompt], *args: _Fields.args, **options: _Fields.kwargs
    ) -> _Result: ...


def takes_options(
    _: Callable[_Fields, object],
) -> Callable[[Callable[..., _Result]], _ForOne[_Fields, _Result]]:
    return _unchanged


def takes_options_for_many(
    _: Callable[_Fields, object],
) -> Callable[[Callable[..., _Result]], _ForMany[_Fields, _Result]]:
    return _unchanged


def takes_settings(
    _: Callable[_Fields, object],
) -> Callable[[Callable[..., _Result]], Callable[_Fields, _Result]]:
    return _unchanged


def _unchanged(method: Any) -> Any:
    return method
