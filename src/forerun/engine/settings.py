"""How an engine is set up."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from forerun.errors import ForerunError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DTYPES = ("auto", "f32", "bf16", "f16", "q8", "q4")
DRAFT_DTYPES = (*DTYPES, "q5")
BACKENDS = ("auto", "native", "torch")
MAX_GAMMA = 64
MAX_THREADS = 1024
_LEAST_MEMORY = 10**6  # less is a number whose unit was forgotten


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The model flags of every command, which are also the arguments of `forerun.load`."""

    model: Any = DEFAULT_MODEL  # a hub id, a folder, a GGUF file or a transformers model
    tokenizer: Any = None  # the transformers tokenizer that goes with a transformers model
    draft: Sequence[Any] = ("auto",)  # keywords, hub ids, paths and plug-in objects
    gamma: int | str = "auto"
    dtype: str = "auto"
    draft_dtype: str = "auto"
    backend: str = "auto"
    device: str | None = None
    threads: int | None = None
    context: int | None = None
    memory: int | str | None = None  # for weights and caches: bytes, or a size such as "8GB"
    trust_remote_code: bool = False
    chat_template: str | None = None  # Jinja, in place of the model's own

    # Not arguments of `load`:
    share_replies: bool = True  # lookup and recycle may draft from the replies to other requests
    share_prefixes: bool = True  # a request may start from the cache of another
    cache_budget: int | None = None  # bytes for all caches; by default, from the free memory

    def __post_init__(self) -> None:
        for name, choices in (
            ("dtype", DTYPES),
            ("draft_dtype", DRAFT_DTYPES),
            ("backend", BACKENDS),
        ):
            if (value := getattr(self, name)) not in choices:
                raise ForerunError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if self.gamma != "auto" and not _is_count(self.gamma, 0, MAX_GAMMA):
            raise ForerunError(
                f"gamma must be 'auto' or a whole number from 0 to {MAX_GAMMA}, not {self.gamma!r}"
            )
        if self.threads is not None and not _is_count(self.threads, 1, MAX_THREADS):
            raise ForerunError(
                f"threads must be a whole number from 1 to {MAX_THREADS}, not {self.threads!r}"
            )
        if self.context is not None and not _is_count(self.context, 2, 2**30):
            raise ForerunError(f"context must be a token count of 2 or more, not {self.context!r}")
        if self.device is not None and not re.fullmatch(r"[a-z]+(:[0-9]+)?", str(self.device)):
            raise ForerunError(f"device must be a name such as cpu or cuda:0, not {self.device!r}")
        self.memory_bytes  # noqa: B018  (refuses a bad size now)

    @cached_property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else _parse_size(self.memory)


def _parse_size(size: object) -> int:
    from pydantic import ByteSize, TypeAdapter  # slow to import, so only for those who need it

    with suppress(ValueError, OverflowError):
        # The parser would stop reading at a comma, and take 1,5GB for one byte.
        plain = re.fullmatch(r"[0-9.]+ ?[A-Za-z]*", str(size))
        if plain and (count := TypeAdapter(ByteSize).validate_python(size)) >= _LEAST_MEMORY:
            return int(count)
    raise ForerunError(f"memory must be a size of 1MB or more, such as 8GB, not {size!r:.40}")


def _is_count(value: object, low: int, high: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and low <= value <= high
