"""A model on the Hugging Face hub, through the cache that every Hugging Face library shares.

The cache is read directly, because importing huggingface_hub and asking the hub would take longer
than loading a small model. A cached model stays at its commit, so its answers do not change.
"""

import errno
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from forerun.errors import ForerunError

logger = logging.getLogger("forerun")

_NAME_PART = r"\w(?:[\w.-]{0,94}\w)?"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LISTING_TIMEOUT_S = 10
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


def is_hub_id(name: str) -> bool:
    well_formed = re.fullmatch(f"(?:{_NAME_PART}/)?{_NAME_PART}", name, re.ASCII)
    return bool(well_formed) and "--" not in name and ".." not in name


def cache_folder() -> Path:
    """Where huggingface_hub keeps its downloads, by its documented variables."""
    env = os.environ
    home = env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(cache)))


class Repository:
    """One commit of a model. `files` names what it holds, downloaded or not."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._cache = cache_folder()
        self._root = self._cache / f"models--{name.replace('/', '--')}"
        commit = self._cached_commit()
        files = self._cached_listing(commit) if commit else None
        self._listed_now = False
        if commit is None or files is None:
            try:
                commit, files = self._list(commit, name)
                self._listed_now = True
            except ForerunError:
                # Another program may have filled the cache without recording a listing.
                if commit is None or not (self._snapshot(commit) / "config.json").is_file():
                    raise
                logger.info("The hub cannot list %s; using the files in the cache.", name)
                files = [path.name for path in self._snapshot(commit).iterdir() if path.is_file()]
        self._commit = commit
        self.folder = self._snapshot(commit)
        self.files = frozenset(files)

    def fetch(self, filename: str) -> Path:
        path = self.folder / filename
        if not path.is_file():
            from huggingface_hub import hf_hub_download

            subject = f"{filename} of {self._name}"
            if not self._listed_now:
                # This fails at once without a network, where a download would retry for long.
                self._list(self._commit, subject)
                self._listed_now = True
            with self._explained(subject):
                hf_hub_download(self._name, filename, revision=self._commit, cache_dir=self._cache)
        return path

    def remember(self) -> None:
        """Record the commit and its listing, so that the next start needs no network."""
        if not self._listed_now:
            return
        with suppress(OSError):  # a read-only cache costs only the same question next time
            _write_whole(self._own_listing(self._commit), json.dumps({"files": sorted(self.files)}))
            if self._cached_commit() is None:
                _write_whole(self._root / "refs" / "main", self._commit)

    def _snapshot(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def _own_listing(self, commit: str) -> Path:
        return self._root / "forerun" / f"{commit}.json"

    def _cached_commit(self) -> str | None:
        with suppress(OSError, ValueError):
            commit = (self._root / "refs" / "main").read_text().strip()
            return commit if _COMMIT.fullmatch(commit) else None
        return None

    def _cached_listing(self, commit: str) -> list[str] | None:
        """Without a listing, a file that the model lacks looks like one not yet downloaded."""
        for path in (self._own_listing(commit), self._root / "trees" / f"{commit}.json"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                files = [str(name) for name in json.loads(path.read_bytes())["files"]]
                if "config.json" in files:
                    return files
        return None

    def _list(self, commit: str | None, subject: str) -> tuple[str, list[str]]:
        from huggingface_hub import HfApi

        with self._explained(subject):
            info = HfApi().model_info(self._name, revision=commit, timeout=_LISTING_TIMEOUT_S)
            if not _COMMIT.fullmatch(info.sha or ""):
                raise ValueError("the reply names no commit")
        return str(info.sha), [file.rfilename for file in info.siblings or ()]

    @contextmanager
    def _explained(self, subject: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise ForerunError(
                f"{self._name} is gated. Accept its terms on its Hugging Face page, then run "
                "`hf auth login` or set HF_TOKEN."
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise ForerunError(
                f"{self._name} is neither a folder nor a model on the Hugging Face hub. Check the "
                "spelling; for a private model, run `hf auth login` or set HF_TOKEN."
            ) from error
        except errors.OfflineModeIsEnabled as error:
            raise ForerunError(
                f"{subject} is not in the cache, and HF_HUB_OFFLINE is set. Unset it, or give a "
                "folder that holds the model."
            ) from error
        except Exception as error:  # each HTTP and Xet client has exceptions of its own
            if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
                raise ForerunError(
                    f"Cannot save {subject} in {self._cache}: {error.strerror}. Free some space, "
                    "or set HF_HOME to a folder that you can write to."
                ) from error
            cause = str(error).strip().partition("\n")[0][:160] or type(error).__name__
            raise ForerunError(
                f"Cannot download {subject} ({cause}). Check the network and try again, or give a "
                "folder that holds the model."
            ) from error


def _write_whole(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text)
    partial.replace(path)
