"""Sends each run of a study to a worker, and brings its folder back."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fedmq.cluster.connection import connect
from fedmq.cluster.inputs import NAMING_FILES, Files, Inputs, read_folder, write_folder
from fedmq.cluster.runner import Outcome, Runner
from fedmq_shared.config.loading import revised
from fedmq_shared.config.roles import SIMULATION
from fedmq_shared.config.settings import Settings, Watching
from fedmq_shared.config.stored import read_settings
from fedmq_shared.errors import FedmqError, InputError
from fedmq_shared.model_files import SETTINGS_FILE, load_schema, save_description
from fedmq_shared.storage.folders import check_run_folder, sole_use_of

log = logging.getLogger("fedmq")

_RETRIES = 2
_NOT_FOR_WORKERS = {"cluster", "threads", *Watching.model_fields}
_SENT = SIMULATION.keys - _NOT_FOR_WORKERS - {"out"}


def simulate_all(runs: Sequence[Settings], address: str) -> Iterator[Settings]:
    """Simulate these runs on a cluster, and yield each once its folder is complete."""
    if idle := sorted(key for key in _NOT_FOR_WORKERS if any(run.is_given(key) for run in runs)):
        log.warning("Ignored, since each run is one thread on a worker: %s.", ", ".join(idle))
    inputs, warned = Inputs(), set()
    with connect(address) as cluster:
        tasks = [(_given(run) | inputs.add(run), _begun(run)) for run in runs]
        with (
            cluster.serving(Runner(inputs.files)),
            tqdm(total=len(runs), unit="run") as bar,
        ):
            waiting = {
                cluster.submit("simulate", *task, retries=_RETRIES): run
                for task, run in zip(tasks, runs, strict=True)
            }
            for future in cluster.as_completed(waiting):
                run, outcome = waiting.pop(future), cluster.answer(future)
                future.release()
                with bar.external_write_mode():
                    for warning in outcome.warnings:
                        if warning not in warned:
                            warned.add(warning)
                            log.warning("%s", warning)
                _keep(run, outcome)
                yield run
                bar.update()


def _given(run: Settings) -> dict[str, Any]:
    """The settings that the user chose, for a file. A default that is left unset may adapt."""
    values = run.model_dump(mode="json", include=set(_SENT), exclude_unset=True)
    return {key: "none" if value is None else value for key, value in values.items()}


def _begun(run: Settings) -> Files:
    """What is in a run's folder already, from an attempt on this machine."""
    assert run.out
    if not run.out.exists():
        return {}
    with sole_use_of(run.out):
        check_run_folder(run.out)
        return read_folder(run.out)


def _keep(run: Settings, outcome: Outcome) -> None:
    """Put the folder in place, whole or not at all, as if the run had been simulated here."""
    assert run.out
    if outcome.status:
        kind = InputError if outcome.status == 2 else FedmqError
        raise kind(f"{run.out} failed on its worker. {outcome.error}")
    draft = run.out.with_name(f"{run.out.name}.part")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(0o700, parents=True)
        write_folder(draft, outcome.folder, durable=True)
        _restore_settings(draft, run)
        shutil.rmtree(run.out, ignore_errors=True)
        draft.rename(run.out)
    except OSError as error:
        raise InputError(
            f"Cannot use {run.out} as a folder: {error.strerror}. Choose another --out."
        ) from None


def _restore_settings(folder: Path, run: Settings) -> None:
    ran = read_settings(folder / SETTINGS_FILE).values
    settled = {key: ran[key] for key in ran.keys() & _SENT - set(NAMING_FILES)}
    save_description(folder, revised(run, **settled), load_schema(folder))
