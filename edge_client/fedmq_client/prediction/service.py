"""The thread that publishes a prediction for each new example."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from fedmq_broker.mqtt.publisher import Publisher
from fedmq_client.prediction.stream import LiveTable
from fedmq_client.prediction.tail import Tail
from fedmq_shared.config.settings import Data
from fedmq_shared.data.notices import held
from fedmq_shared.data.paths import tables_in
from fedmq_shared.data.tables.formats.rows import SUFFIXES
from fedmq_shared.prediction.files import reading_for
from fedmq_shared.prediction.predictor import Predictor
from fedmq_shared.protocol.messages import InUse

log = logging.getLogger("fedmq.client")

POLL_SECONDS = 0.01  # between looks at a file that another program writes
RETRY_SECONDS = 1.0
REPORT_SECONDS = 60.0


class PredictionService:
    """Follows the tables at `path` while its block lasts. They are its queue if its broker is away.

    With `is_woken`, their writer calls `wake`. `on_report` is called when `report` has changed.
    """

    def __init__(
        self, path: Path, settings: Data, name: str, publisher: Publisher, *, is_woken: bool
    ) -> None:
        self.predictor: Predictor | None = None
        self.report: InUse | None = None
        self.on_report: Callable[[], None] = lambda: None
        self._path, self._settings, self._name = path, settings, name
        self._publisher = publisher
        self._pause = RETRY_SECONDS if is_woken else POLL_SECONDS
        self._lock = threading.Lock()  # held while the model is used, or replaced
        self._files: dict[object, tuple[Tail, LiveTable]] = {}
        self._next_scan = self._next_report = self._next_ping = -math.inf
        self._unsent: list[bytes] = []
        self._predictions = self._alarms = 0
        self._last_error = ""
        self._woken, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="fedmq-predict", daemon=True)

    def __enter__(self) -> Self:
        self._publisher.connect()  # a refusal at the start is the owner's to mend
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self.wake()
        self._thread.join(2.0)

    def wake(self) -> None:
        self._woken.set()

    def use(self, predictor: Predictor) -> None:
        """Predict with this model and its threshold from now on."""
        blank = {"threshold": None}
        with self._lock:
            last, self.predictor = self.predictor, predictor
            schemas = (each and each.schema.model_copy(update=blank) for each in (last, predictor))
            if next(schemas) != next(schemas):
                self._files = {}
                self._scan(predictor, from_end=True)
            self._update_report()

    def _serve(self) -> None:
        is_connected = False
        while not self._closing.is_set():
            pause, now = RETRY_SECONDS, time.monotonic()
            self._woken.clear()
            try:
                if now >= self._next_ping:
                    self._next_ping, is_connected = now + RETRY_SECONDS, False
                    is_connected = self._publisher.connect()
                if is_connected:
                    pause = 0 if self._unsent or self._predict(now) else self._pause
                    if not self._unsent or self._publisher.publish(self._unsent):
                        self._unsent = []
                    else:
                        self._next_ping, pause = now, RETRY_SECONDS / 4
            except Exception as error:  # from a model, a table or a broker; predictions must go on
                if str(error) != self._last_error:
                    log.warning("Some predictions are left out: %s", error)
                self._last_error = str(error)
            self._woken.wait(pause)
        self._publisher.close()

    def _predict(self, now: float) -> bool:
        """Answer for a block of each table's new lines. Returns whether there were any."""
        with self._lock:
            if not (predictor := self.predictor):
                return False
            if now >= self._next_scan:
                self._next_scan = now + RETRY_SECONDS
                self._scan(predictor, from_end=False)
            blocks = [
                (table, lines) for tail, table in self._files.values() if (lines := tail.read())
            ]
            examples = [example for table, lines in blocks for example in table.examples(lines)]
            answers = predictor.answers(np.array([example.values for example in examples]))
            for example, answer in zip(examples, answers, strict=True):
                if answer.get("anomaly") is not None:
                    answer["anomaly"] = bool(answer["anomaly"])
                whose = {"device": self._name, "round": predictor.round}
                self._unsent.append(msgspec.json.encode(example.origin | whose | answer))
                self._predictions += 1
                self._alarms += 1 if answer.get("anomaly") else 0
            if now >= self._next_report:
                self._update_report()
        return bool(blocks)

    def _scan(self, predictor: Predictor, *, from_end: bool) -> None:
        """Find the tables. In a folder, one that is rotated keeps its inode and so its place."""
        paths: dict[object, Path] = {self._path: self._path}
        if self._path.is_dir():
            paths = {}
            with held([]):
                for path in filter(can_follow, tables_in(self._path)):
                    with suppress(OSError):
                        paths[path.stat().st_ino] = path
        known, self._files = self._files, {}
        replaced = {known[key][0].path: known[key] for key in known.keys() - paths.keys()}
        for key, path in paths.items():
            if key not in known and path in replaced:
                known[key] = replaced[path]
            if key in known:
                known[key][0].path = known[key][1].path = path
                self._files[key] = known[key]
                continue
            tail, schema = Tail(path), predictor.schema
            past = tail.skip_to_end() if from_end else []
            self._files[key] = (
                tail,
                LiveTable(path, schema, reading_for(schema, self._settings), past),
            )

    def _update_report(self) -> None:
        assert self.predictor
        round_, threshold = self.predictor.round or 0, self.predictor.schema.threshold
        report = InUse(round_, self._predictions, self._alarms, threshold)
        if report != self.report:
            self.report, self._next_report = report, time.monotonic() + REPORT_SECONDS
            self.on_report()


def can_follow(path: Path) -> bool:
    """Whether a logger can add lines to a file of this name. One that was rotated is done."""
    is_rotated = path.suffix[1:].isdecimal() and Path(path.stem).suffix.lower() in SUFFIXES
    return not is_rotated and path.suffix.lower() not in (".gz", ".xlsx", ".xlsm", ".npz")
