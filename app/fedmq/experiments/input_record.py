"""Records what a run's files held when it began, so that no result outlives its inputs."""

import hashlib
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fedmq.user_code.sources import source_files
from fedmq_shared.config.settings import PLUGIN_SETTINGS, Settings
from fedmq_shared.config.specs import is_broker_url, is_factory
from fedmq_shared.data.images import files_under
from fedmq_shared.data.named import NAMES, packed_named
from fedmq_shared.errors import InputError
from fedmq_shared.protocol.binary import digest_of
from fedmq_shared.storage.durable import replacing
from fedmq_shared.storage.folders import check_run_folder, sole_use_of

FILE = "inputs.json"


class _Content(NamedTuple):
    """A digest of the files behind a setting, and when the last of them was modified."""

    digest: str
    modified: float


class InputRecord:
    """Checks and writes the record in each run of a study. It reads each input once."""

    def __init__(self) -> None:
        self._contents: dict[str, _Content] = {}

    def first_changed(self, run: Settings, written_at: float) -> str | None:
        """An input that has changed since the run. One with no record goes by `written_at`."""
        assert run.out
        file, now = run.out / FILE, dict(self._inputs(run))
        if not file.exists():
            return next((name for name in now if now[name].modified > written_at), None)
        try:
            then = dict(json.loads(file.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise InputError(f"{file} is damaged. Remove it, or choose another --out.") from None
        return next((name for name in now if name in then and now[name].digest != then[name]), None)

    def write(self, run: Settings) -> None:
        assert run.out
        digests = {name: content.digest for name, content in self._inputs(run)}
        with sole_use_of(run.out):
            check_run_folder(run.out)
            with replacing(run.out / FILE) as stream:
                stream.write(json.dumps(digests).encode())

    def _inputs(self, run: Settings) -> Iterator[tuple[str, _Content]]:
        """Each input, under the name by which the settings give it."""
        if run.dataset in NAMES and run.data_dir:
            name = f"{run.dataset} in {run.data_dir}"
            if name not in self._contents:
                packed = packed_named(run.dataset, run.data_dir)
                self._contents[name] = _Content(digest_of(*packed.values()).hex(), 0)
            yield name, self._contents[name]
        is_path = run.dataset not in (*NAMES, "none") and not is_broker_url(run.dataset)
        paths = (run.dataset if is_path else None, run.validation, run.weights)
        sources = {str(path): _data_files for path in paths if path}
        sources |= dict.fromkeys(filter(is_factory, _specs(run)), _code_files)
        for name, find_files in sources.items():
            if name not in self._contents:
                self._contents[name] = _content_of(*find_files(name))
            yield name, self._contents[name]


def _specs(run: Settings) -> Iterator[str]:
    yield from (kind.policy for kind in run.devices if kind.policy)
    for key in ("model", *PLUGIN_SETTINGS):
        value = getattr(run, key) or ()
        yield from [value] if isinstance(value, str) else value


def _data_files(name: str, /) -> tuple[Path, list[Path]]:
    path = Path(name).expanduser()
    files = files_under(path, set()) if path.is_dir() else [path]
    return path, [file for file in files if file == path or not file.name.startswith(".")]


def _code_files(name: str) -> tuple[Path, list[Path]]:
    """The files that a factory can import beside it, or else those of its installed package."""
    root, files = source_files(name)
    source = name.rpartition(":")[0]
    package = source.partition(".")[0]
    if files or source.endswith(".py") or not package.isidentifier():
        return root, files
    found = importlib.util.find_spec(package)
    if not (found and found.origin):
        return root, []
    file = Path(found.origin)
    return file.parent, sorted(file.parent.rglob("*.py")) if file.stem == "__init__" else [file]


def _content_of(root: Path, files: list[Path]) -> _Content:
    digest, modified = hashlib.sha256(), 0.0
    for file in filter(Path.is_file, files):
        try:
            with file.open("rb") as stream:
                content = hashlib.file_digest(stream, "sha256").digest()
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}. Make it readable.") from None
        digest.update(bytes(file.relative_to(root)) + b"\0" + content)
        modified = max(modified, file.stat().st_mtime)
    return _Content(digest.hexdigest(), modified)
