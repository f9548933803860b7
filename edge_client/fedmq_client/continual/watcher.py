"""In a run with no end, looks at a device's new data whenever its client is idle."""

import logging
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fedmq_client.continual.drift import DriftWatch
from fedmq_client.jobs import Job
from fedmq_client.own_model.learner import Learner
from fedmq_client.session.client import Client
from fedmq_client.state_store import StateStore
from fedmq_shared import anomaly
from fedmq_shared.dataset import Dataset, Unlabelled
from fedmq_shared.protocol.events import Action, Event, Finished, Received, Send, Work
from fedmq_shared.protocol.messages import Drifted, Finding, Welcome
from fedmq_shared.protocol.topics import AGGREGATOR
from fedmq_shared.state_dict import pack_state, unpack_state
from fedmq_shared.tensors.layout import Weights
from fedmq_shared.tensors.packing import Array

log = logging.getLogger("fedmq.client")

LOOK_SECONDS = 2.0
PAUSE_FACTOR = 20  # a look is followed by a pause of this many times its CPU time
SAMPLE = 512  # normal examples, by which new ones are judged
FLAGGED_SHARE = 0.25  # of a block, which makes it unusual to a detector
# To other models it is unusual if its loss passes twice the usual by this much:
CLASS_MARGIN, NUMBER_MARGIN = 0.5, 0.1  # one or two sure mistakes; a tenth of the labels' variance

_SAID = {
    "new": "Offering %d new examples.",
    "unusual": "The model fits the last %d examples badly. They are not learned yet.",
    "passed": "The change ended after %d examples, so it was no drift.",
    "shared": "Drift: most devices share the change. Its %d examples are learned.",
    "lasted": "Drift: the change has lasted for %d examples. They are learned.",
}


class Watcher:
    """A client's state machine, together with the watch on its data."""

    def __init__(self, client: Client, learner: Learner, store: StateStore) -> None:
        self.meter = client.meter
        self._client, self._learner, self._store = client, learner, store
        self._instance = client.last_will.instance
        self._run = b""  # empty unless it has no end
        self._watch: DriftWatch | None = None
        self._last: Finding | None = None
        self._is_shared = False
        self._look_at = math.inf
        self._model: tuple[int, Weights] | None = None  # a copy, since a download alters its own
        self._last_error = ""

    @property
    def done(self) -> bool:
        return self._client.done

    @property
    def wake_at(self) -> float:
        return min(self._client.wake_at, self._look_at if self._client.idle_in else math.inf)

    def handle(self, event: Event, now: float) -> list[Action]:
        actions = self._client.handle(event, now)
        match event:
            case Received(_, Welcome() as welcome) if welcome.instance == self._instance:
                actions += self._on_welcome(welcome, now)
            case Received(_, Drifted(run, seen)) if self._last:
                self._is_shared |= self._last[:3] == (run, "unusual", seen)
            case Finished(result, seconds, cpu_share, Job.LOOK) if self._run:
                self._look_at = now + max(LOOK_SECONDS, PAUSE_FACTOR * seconds * cpu_share)
                actions += self._on_looked(result)
        return actions + (self._look() if now >= self._look_at else [])

    def _on_welcome(self, welcome: Welcome, now: float) -> list[Action]:
        data = self._learner.data
        if welcome.rounds or data is None or data.keys is None:
            self._run, self._look_at = b"", math.inf
        elif welcome.run != self._run:
            self._run, self._look_at = welcome.run, now
            saved = self._store.load("drift")
            if "last" in saved:
                self._last = Finding(**unpack_state(saved["last"].tobytes()))
            if not (self._last and self._last.run == welcome.run):
                self._last, saved = None, {}
            self._model = None
            self._watch = watch = DriftWatch(data, saved)
            with self._learner.in_use:
                self._learner.use(watch.normal())
        return [Send(AGGREGATOR, self._last)] if self._run and self._last else []

    def _look(self) -> list[Action]:
        if not (self._client.idle_in and self._watch):
            return []
        news, replica = self._client.idle_in
        is_current = replica.version == news.version
        if replica.weights and replica.version and replica.version != (self._model or [0])[0]:
            self._model = replica.version, replica.weights.copy()
        self._look_at, is_shared, self._is_shared = math.inf, self._is_shared, False
        is_resting = news.phase == "resting" and is_current
        job = partial(self._review, self._watch, news.round, is_resting, is_shared)
        return [Work(job, 0, Job.LOOK)]

    def _review(
        self, watch: DriftWatch, round_: int, is_resting: bool, is_shared: bool
    ) -> list[Finding]:
        learner, run = self._learner, self._run
        with learner.in_use:
            before = watch.progress
            if data := learner.grown():
                watch.take(data)
            if is_shared:
                watch.share(round_)
            judge = partial(self._judge, self._model[1]) if self._model else None
            watch.review(judge, round_, is_resting=is_resting)
            if watch.progress != before:
                learner.use(watch.normal())
        findings, watch.findings = [Finding(run, *each) for each in watch.findings], []
        if findings:  # between them nothing is stored: a restart reviews those examples again
            last = np.frombuffer(pack_state(findings[-1]._asdict()), np.uint8)
            self._store.save("drift", watch.state_dict() | {"last": last})
        return findings

    def _judge(self, weights: Weights, normal: Dataset) -> Callable[[Dataset], bool]:
        trainer = self._learner.trainer

        def scores(data: Dataset) -> Array:
            return anomaly.anomaly_scores(trainer.outputs(weights, data), data)

        if isinstance(normal, Unlabelled):
            limit = anomaly.threshold([anomaly.histogram(scores(_sample(normal)))]) or math.inf
            return lambda block: bool((~(scores(block) <= limit)).mean() >= FLAGGED_SHARE)
        usual = trainer.evaluate(weights, _sample(self._learner.split(normal)[1] or normal)).loss
        limit = usual + abs(usual) + (NUMBER_MARGIN if normal.is_regression else CLASS_MARGIN)
        return lambda block: trainer.evaluate(weights, block).loss > limit

    def _on_looked(self, result: list[Finding] | Exception) -> list[Action]:
        if isinstance(result, Exception):
            if str(result) != self._last_error:
                log.warning("Could not take in the new data: %s", result)
            self._last_error = str(result)
            return []
        for finding in result:
            log.info(_SAID[finding.kind], finding.examples)
            self._last = finding
        return [Send(AGGREGATOR, finding) for finding in result]


def _sample(data: Dataset) -> Dataset:
    count = min(len(data), SAMPLE)
    return data.subset(np.arange(count) * len(data) // count)
