"""The models on this machine, by the names that `--model` takes: downloads and packed copies."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from huggingface_hub import scan_cache_dir

from forerun.checkpoint import store
from forerun.checkpoint.filenames import CONFIG
from forerun.checkpoint.gguf import files as gguf_files
from forerun.checkpoint.hub import cache_folder, recorded_files
from forerun.errors import ForerunError

UNNAMED = "(packed by an earlier release)"
_HASH = re.compile("[0-9a-f]+")  # the name of a whole blob or a commit
_RECORD = re.compile(r"(\.no_exist|trees|forerun)/[0-9a-f]{40}(\.json|/.+)")


@dataclass
class Holding:
    """What is kept of one model."""

    name: str
    repository: Path | None = None  # its folder in the hub's cache
    files: list[Path] = field(default_factory=list)  # there: in snapshots, and unlinked blobs
    packed: list[Path] = field(default_factory=list)

    @property
    def downloaded_bytes(self) -> int:
        return _size(map(os.path.realpath, self.files))

    @property
    def packed_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.packed)


class Inventory:
    def __init__(self) -> None:
        by_name: dict[str, Holding] = {}
        names: dict[Path, str] = {}  # of each downloaded file's model
        for repository in Path(os.path.realpath(cache_folder())).glob("models--*/"):
            for name, file in _named_files(repository):
                by_name.setdefault(name, Holding(name, repository)).files.append(file)
                names[_in_real_folder(file)] = name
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


def remove_downloads(holdings: Sequence[Holding]) -> tuple[int, list[Path]]:
    """Remove what the hub's cache owns. Returns the bytes of that, and the files that stay.

    The cache owns its whole blobs and the links to them. A file that someone put into a snapshot,
    or linked from there, is theirs, and an unfinished download may be another program's.
    """
    freed, left = 0, list[Path]()
    for repository in {holding.repository for holding in holdings if holding.repository}:
        chosen = {file for each in holdings if each.repository == repository for file in each.files}
        is_whole = chosen == set(_files(repository))
        freed += _remove_owned(repository, chosen)
        records = [file for file in _walk(repository) if _is_record(file, repository)]
        stay = [file for file in (_walk(repository) if is_whole else chosen) if file not in records]
        left += filter(os.path.lexists, stay)
        if is_whole and not stay:  # what stays may need the records, and the folders
            for record in records:
                record.unlink()
            for folder, _, _ in os.walk(repository, topdown=False):
                with suppress(OSError):  # it is not empty
                    os.rmdir(folder)
    return freed, sorted(left)


def _is_record(file: Path, repository: Path) -> bool:
    """Whether it only says what the hub has."""
    name = file.relative_to(repository).as_posix()
    if name.startswith("refs/") and file.is_file() and file.stat().st_size < 100:
        return bool(_HASH.fullmatch(file.read_text(errors="replace").strip()))
    return bool(_RECORD.fullmatch(name))


def _remove_owned(repository: Path, chosen: set[Path]) -> int:
    owned = {file: blob for file in chosen if (blob := _blob(file, repository))}
    needed = {os.path.realpath(file) for file in _files(repository) if file not in owned}
    blobs = {blob for blob in owned.values() if os.path.realpath(blob) not in needed}
    freed = _size(blobs)
    for file, blob in owned.items():
        if file != blob:
            file.unlink()
    # Only the library knows which blobs lead on to a store that repositories share.
    nothing = scan_cache_dir(repository.parent).delete_revisions()
    replace(nothing, blobs=frozenset(filter(os.path.lexists, blobs))).execute()
    if stuck := next(filter(os.path.lexists, blobs), None):
        raise ForerunError(f"Cannot remove {stuck}. Check its permissions.")
    return freed


def _blob(file: Path, repository: Path) -> Path | None:
    """What holds the file's bytes, if that is a whole download of the repository's."""
    folder, *rest = file.relative_to(repository).parts
    if folder == "snapshots" and not file.is_symlink():
        # On a disk without links, the hub puts the files themselves into the snapshot.
        commit, name = rest[0], "/".join(rest[1:])
        is_listed = name in (recorded_files(repository, commit) or ())
        has_links = any(map(Path.is_symlink, _walk(repository / folder / commit)))
        return file if is_listed and not has_links else None
    is_whole = folder == "snapshots" or _HASH.fullmatch(file.name)  # only then is it linked to
    if folder == "snapshots":
        file = file.parent / os.readlink(file)
    is_own = os.path.realpath(file.parent) == os.path.realpath(repository / "blobs")
    return repository / "blobs" / file.name if is_own and is_whole else None


def _files(repository: Path) -> list[Path]:
    """Those of its snapshots, and the blobs that none of them links to."""
    files = list(_walk(repository / "snapshots"))
    linked = {_blob(file, repository) for file in files}
    blobs = filter(Path.is_file, repository.glob("blobs/*"))
    return files + [blob for blob in blobs if blob not in linked]


def _walk(folder: Path) -> Iterator[Path]:
    """Its files and links. No link is followed."""
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        yield from _walk(path) if path.is_dir() and not path.is_symlink() else [path]


def _size(files: Iterable[Path | str]) -> int:
    return sum(os.path.getsize(file) for file in set(files) if os.path.isfile(file))


def _named_files(repository: Path) -> Iterator[tuple[str, Path]]:
    """The cache is shared, so it may also hold what is no model."""
    by_name = defaultdict(list)
    for file in _files(repository):  # snapshots/COMMIT/NAME, or blobs/HASH, which has no name
        by_name["/".join(file.relative_to(repository).parts[2:])].append(file)
    labels = _labels(by_name)
    is_model = any(name in ("", CONFIG) or name.lower().endswith(".gguf") for name in by_name)
    hub_id = repository.name.removeprefix("models--").replace("--", "/")
    for name, files in by_name.items() if is_model else ():
        model = f"{hub_id}:{labels[name]}" if name in labels else hub_id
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
