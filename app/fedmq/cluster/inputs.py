"""The files that a study reads, gathered to be laid out again in a worker's folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedmq.user_code.sources import source_files
from fedmq_shared.config.fleet import as_tables
from fedmq_shared.config.settings import PLUGIN_SETTINGS, Settings
from fedmq_shared.config.specs import is_factory
from fedmq_shared.data.images import files_under
from fedmq_shared.data.named import NAMES, packed_named
from fedmq_shared.errors import InputError
from fedmq_shared.storage.durable import replacing

Files = dict[str, bytes]
"""Contents by relative path."""

MIRROR = "fedmq-inputs"
"""The folder on a worker that stands for the root of the user's file system."""

_PATHS = ("validation", "weights")
_CODE = ("model", *PLUGIN_SETTINGS)
NAMING_FILES = ("dataset", "data_dir", "devices", *_PATHS, *_CODE)


class Inputs:
    """Collects the files that settings name, each once."""

    def __init__(self) -> None:
        self.files: Files = {}
        self._added: set[object] = set()

    def add(self, settings: Settings) -> dict[str, Any]:
        """Add a run's files. Returns the settings that name them in the worker's folder."""
        moved: dict[str, Any] = {}
        if settings.dataset in NAMES:
            moved["data_dir"] = self._add_named(settings.dataset, settings.data_dir)
        elif settings.dataset != "none":
            moved["dataset"] = self._add_path(Path(settings.dataset))
        for key in _PATHS:
            if path := getattr(settings, key):
                moved[key] = self._add_path(path)
        for key in filter(settings.is_given, _CODE):
            specs = getattr(settings, key)
            is_one = isinstance(specs, str)
            moved[key] = self._add_code(specs) if is_one else list(map(self._add_code, specs))
        if settings.devices:
            moved["devices"] = as_tables(settings.devices)
            for kind in moved["devices"]:
                kind |= {"policy": self._add_code(kind["policy"])} if "policy" in kind else {}
        return moved

    def _is_new(self, source: object) -> bool:
        is_new = source not in self._added
        self._added.add(source)
        return is_new

    def _add_named(self, name: str, folder: Path | None) -> str:
        there = _mirrored(folder or Path())
        if self._is_new((name, there)):
            for file, content in packed_named(name, folder).items():
                self.files[f"{there}/{file}"] = content
        return there

    def _add_path(self, path: Path) -> str:
        """A path that does not exist is left for the worker's reader to explain."""
        path = path.expanduser()
        there = _mirrored(path)
        if self._is_new(there):
            if path.is_dir():
                self.files |= {f"{there}/{name}": data for name, data in read_folder(path).items()}
            elif path.exists():
                self.files[there] = _read(path)
        return there

    def _add_code(self, spec: str) -> str:
        if not is_factory(spec):
            return spec
        source, _, name = spec.rpartition(":")
        root, files = source_files(spec)
        if source.endswith(".py"):
            self.files |= {_mirrored(file): _read(file) for file in files}
            return f"{_mirrored(Path(source).resolve())}:{name}"
        self.files |= {file.relative_to(root).as_posix(): _read(file) for file in files}
        return spec


def _mirrored(path: Path) -> str:
    # Links stay unresolved, since a reader goes by the name that it is given.
    whole = Path(os.path.normpath(path.expanduser().absolute()))
    return "/".join([MIRROR, *whole.parts[1:]])


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Make it readable.") from None


def read_folder(folder: Path) -> Files:
    files = filter(Path.is_file, files_under(folder, set()))
    return {file.relative_to(folder).as_posix(): _read(file) for file in files}


def write_folder(folder: Path, files: Mapping[str, bytes], *, durable: bool = False) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name, durable=durable, new=True) as stream:
            stream.write(content)
