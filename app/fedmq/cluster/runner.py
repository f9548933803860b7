"""A worker's side of a study. Each run is a `fedmq simulate` process of its own.

So runs share no generators and no imported modules, and one that is called off can be ended.
"""

import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

from distributed import get_worker

from fedmq.cluster.inputs import MIRROR, Files, read_folder, write_folder
from fedmq_broker.local.process import Child
from fedmq_shared.config.toml_files import write_toml
from fedmq_shared.errors import FedmqError

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
_SIGNALLED = 128


class Outcome(NamedTuple):
    """How a run on a worker ended."""

    status: int
    folder: Files
    warnings: list[str]
    error: str


class Runner:
    """Lays a study's inputs out in a folder, and simulates runs there."""

    def __init__(self, inputs: Files) -> None:
        self._inputs = inputs
        self._children: set[Child] = set()

    def __enter__(self) -> Self:
        self._scratch = TemporaryDirectory(
            dir=get_worker().local_directory, ignore_cleanup_errors=True
        )
        self._root = Path(self._scratch.name).resolve()
        write_folder(self._root, self._inputs)
        self._inputs = {}
        return self

    def __exit__(self, *_: object) -> None:
        for child in list(self._children):
            child.stop()
        self._scratch.cleanup()

    def __call__(self, settings: Mapping[str, Any], begun: Files) -> Outcome:
        """Simulate a run, going on from the files that it has `begun`."""
        with TemporaryDirectory(dir=self._root, ignore_cleanup_errors=True) as name:
            config, out, log = (Path(name, part) for part in ("config.toml", "run", "log"))
            write_toml(config, settings)
            write_folder(out, begun)
            command = [sys.executable, "-P", "-m", "fedmq", "simulate", "--threads=1"]
            command += ["--log-format=json", f"--config={config}", f"--out={out}"]
            child = Child(command, log, os.environ | _ONE_THREAD, self._root)
            self._children.add(child)
            status = child.wait() or 0
            child.release()
            self._children.discard(child)
            if status > _SIGNALLED:  # raised, so that Dask tries again
                raise FedmqError(
                    f"A run was ended by signal {status - _SIGNALLED} on its worker, most likely "
                    "for lack of memory. Give the workers more, and run the same command again."
                )
            warnings, error = _problems_in(child.output())

            def for_user(message: str) -> str:
                message = message.replace(f" (settings file: {config})", "")
                message = message.replace(str(out), "its folder")
                return re.sub(f"({re.escape(str(self._root))}/)?{MIRROR}", "", message)

            files = {} if status else read_folder(out)
            return Outcome(status, files, list(map(for_user, warnings)), for_user(error))


def _problems_in(output: str) -> tuple[list[str], str]:
    """The warnings in a command's JSON log, and its last error or else the last other line."""
    warnings, error = [], ""
    for line in output.splitlines():
        try:
            record = json.loads(line)
            level, message = record["level"], record["message"]
        except (ValueError, TypeError, KeyError):  # a traceback, or a user's own print
            error = error if error.startswith("Error: ") else line
            continue
        if level == "error" and message.startswith("Error: "):
            error = message
        elif level != "info":
            warnings.append(message)
    return warnings, error.removeprefix("Error: ")
