"""The models on this machine, by the names that `--model` takes: downloads and packed copies."""

import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from huggingface_hub import CachedFileInfo, CachedRepoInfo, HFCacheInfo, scan_cache_dir

from forerun.checkpoint import store
from forerun.checkpoint.gguf import files as gguf_files
from forerun.checkpoint.hub import cache_folder
from forerun.checkpoint.layout import CONFIG
from forerun.errors import ForerunError

UNNAMED = "(packed by an earlier release)"


@dataclass
class Holding:
    """What is kept of one model. A user's own files are never among it."""

    name: str
    downloaded: list[CachedFileInfo] = field(default_factory=list)
    packed: list[Path] = field(default_factory=list)
    # A repository's folder, if a download there is unfinished or damaged, and the bytes of that.
    leftovers: tuple[Path, int] | None = None

    @property
    def has_download(self) -> bool:
        return bool(self.downloaded or self.leftovers)

    @property
    def downloaded_bytes(self) -> int:
        whole = sum({file.blob_path: file.size_on_disk for file in self.downloaded}.values())
        return whole + (self.leftovers[1] if self.leftovers else 0)

    @property
    def packed_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.packed)


class Inventory:
    def __init__(self) -> None:
        self._caches = dict(_repositories())
        by_name: dict[str, Holding] = {}
        names: dict[Path, str] = {}  # of each downloaded file's model
        for repo in self._caches:
            for name, file in _named_files(repo):
                by_name.setdefault(name, Holding(name)).downloaded.append(file)
                names[file.file_path] = name
        readable = {repo.repo_path.name for repo in self._caches}
        for folder in cache_folder().glob("models--*/"):
            pattern = "blobs/*.incomplete" if folder.name in readable else "blobs/*"
            if blobs := list(filter(Path.exists, folder.glob(pattern))):
                name = folder.name.removeprefix("models--").replace("--", "/")
                size = sum(blob.stat().st_size for blob in blobs)
                by_name.setdefault(name, Holding(name)).leftovers = folder, size
        for path, source in store.copies():
            name = names.get(_in_real_folder(source), _own_name(source)) if source else UNNAMED
            by_name.setdefault(name, Holding(name)).packed.append(path)
        self.holdings = [by_name[name] for name in sorted(by_name, key=str.casefold)]

    def find(self, name: str) -> list[Holding]:
        """A repository's name takes in all of its GGUF files. As in loading, a path goes first."""
        path = Path(os.path.expanduser(name)).absolute()
        paths = {str(_in_real_folder(path)), os.path.realpath(path)}
        found = [holding for holding in self.holdings if holding.name in paths]
        if not found and not path.exists():
            wanted = name.removeprefix("hf.co/").casefold()
            found = [
                holding
                for holding in self.holdings
                if wanted in (holding.name.casefold(), holding.name.casefold().partition(":")[0])
            ]
        if not found:
            raise ForerunError(
                f"Forerun keeps no download or packed copy of {name!r:.200}. `forerun list` shows "
                "the names."
            )
        return found

    def remove_downloads(self, holdings: Sequence[Holding]) -> None:
        chosen = {file for holding in holdings for file in holding.downloaded}
        for repo, cache in self._caches.items():
            if chosen & _files(repo):
                _remove(cache, repo, chosen)
        for folder, _ in filter(None, (holding.leftovers for holding in holdings)):
            if folder.exists():
                shutil.rmtree(folder)
        if left := [file.file_path for file in chosen if os.path.lexists(file.file_path)]:
            raise ForerunError(f"Cannot remove {left[0]}. Check its permissions.")


def _repositories() -> Iterator[tuple[CachedRepoInfo, HFCacheInfo]]:
    """Each with a cache of it alone: deleting goes by commit, and a fork has the same commits."""
    if cache_folder().is_dir():
        cache = scan_cache_dir(cache_folder())
        yield from ((repo, replace(cache, repos=frozenset([repo]))) for repo in cache.repos)


def _remove(cache: HFCacheInfo, repo: CachedRepoInfo, chosen: set[CachedFileInfo]) -> None:
    if not (kept := _files(repo) - chosen):
        cache.delete_revisions(*(revision.commit_hash for revision in repo.revisions)).execute()
        return
    own = _files(repo) & chosen
    blobs = {file.blob_path for file in own} - {file.blob_path for file in kept}
    for file in own:
        file.file_path.unlink()
    replace(cache.delete_revisions(), blobs=frozenset(filter(os.path.lexists, blobs))).execute()


def _files(repo: CachedRepoInfo) -> set[CachedFileInfo]:
    return {file for revision in repo.revisions for file in revision.files}


def _named_files(repo: CachedRepoInfo) -> Iterator[tuple[str, CachedFileInfo]]:
    """The cache is shared, so it may also hold what is no model."""
    by_name = defaultdict(list)
    for revision in repo.revisions if repo.repo_type == "model" else ():
        for file in revision.files:
            by_name[file.file_path.relative_to(revision.snapshot_path).as_posix()].append(file)
    labels = _labels(by_name)
    is_model = any(name == CONFIG or name.lower().endswith(".gguf") for name in by_name)
    for name, files in by_name.items() if is_model else ():
        model = f"{repo.repo_id}:{labels[name]}" if name in labels else repo.repo_id
        yield from ((model, file) for file in files)


def _labels(files: Collection[str]) -> dict[str, str]:
    """For each file of a GGUF model, what follows the colon in that model's name."""
    return {
        name: gguf_files.label(first, files)
        for first in gguf_files.models(files)
        for name in gguf_files.splits(first)
    }


def _own_name(source: Path) -> str:
    path = _in_real_folder(source)
    return str(path.parent if path.suffix == ".safetensors" else path)


def _in_real_folder(path: Path) -> Path:
    """The file itself may be a link to a blob, whose name says nothing."""
    return Path(os.path.realpath(path.parent), path.name)
