"""Keeps a run's results current in its folder: the summary, the last model and the best."""

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fedmq.models.registry import is_own_code
from fedmq.reporting import scores
from fedmq.runtime.results.baselines import describe_scores
from fedmq.runtime.results.best_model import LAST_FILE, BestModel
from fedmq.runtime.results.result import Result
from fedmq.runtime.server_spec import ServerSpec
from fedmq_aggregator.evaluation.central import Evaluator
from fedmq_aggregator.evaluation.federated import pooled
from fedmq_aggregator.server.run import Run
from fedmq_aggregator.storage import summary
from fedmq_aggregator.storage.noise import is_noise_seeded
from fedmq_client.torch.trainer import TorchTrainer
from fedmq_shared import anomaly
from fedmq_shared.config.settings import Settings
from fedmq_shared.data.forecast import forecast_errors
from fedmq_shared.dataset import Dataset, Unlabelled
from fedmq_shared.model_files import save_graph, save_model, save_schema
from fedmq_shared.tensors.layout import Weights
from fedmq_shared.tensors.packing import Array
from fedmq_shared.torch.metrics import Score
from fedmq_shared.torch.model import TorchModel

_CHORE_SHARE = 0.02  # of the run's time, at most, for the summary, and for each other chore


class _Pacer:
    """Lets a chore run at most once in so many seconds, and for a small share of the time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._next = -math.inf

    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._next = started + max(self._seconds, (time.monotonic() - started) / _CHORE_SHARE)


class ResultFiles:
    """Scores the model on the test data and writes the files, now and then and at the end."""

    def __init__(self, spec: ServerSpec, run: Run, network: TorchModel, settings: Settings) -> None:
        self._described = describe_scores(spec, network)
        self._spec = spec
        self._run = run
        self._network = network
        self._best = BestModel(run.store, run.model.layout)
        self._test_score: Score | None = None
        self._roc_auc: float | None = None
        self._summarising, self._testing, self._saving = _Pacer(1), _Pacer(1), _Pacer(60)
        self._keeps_graph = settings.out is not None and is_own_code(settings.model)
        self._save_graph(run.model.reported)  # now, so that a run that is killed has one
        self._described["kinds"] = {k: kind for k, kind in spec.kinds.items() if kind != "honest"}
        optimizer = "task" if spec.task.has_own_training else settings.config.optimizer
        self._described["optimizer"] = optimizer
        database = run.store.database  # so that a page can name the first round's score
        summary.save_scores(database, summary.read_scores(database) | self._described)

    def round_score(self, row: Mapping[str, Any]) -> scores.Score:
        return scores.round_score(self._described, row)

    def after_round(self) -> None:
        run, weights = self._run, self._run.model.reported
        if run.score:
            self._best.observe(run.state.round, run.score, weights)
        if self._testing.due():
            self._test(weights)
        if self._summarising.due():
            self._summarise(weights)
        if self._saving.due():
            self._save(weights)

    def on_rest(self) -> None:
        """Bring every file up to date, since no round may follow for long."""
        weights = self._run.model.reported
        self._save(weights)
        self._test(weights)
        self._summarise(weights)

    def final_weights(self) -> Weights:
        """The last weights, unless the best are clearly better."""
        last, best, evaluator = self._run.model.reported, self._best, self._run.pipeline.evaluator
        settings = self._run.settings  # with no end, the data changes, and the best is the last
        if not (settings.keep_best and settings.rounds and evaluator and best.weights):
            return last
        return best.weights if best.clearly_beats(evaluator.score(last)) else last

    def finish(self) -> Result:
        run, weights, folder = self._run, self.final_weights(), self._run.store.folder
        self._save(weights)
        self._save_graph(weights)
        if weights is run.model.reported:
            (folder / LAST_FILE).unlink(missing_ok=True)
        else:
            save_model(folder, run.model.layout, run.model.reported, LAST_FILE)
        self._test(weights)
        self._summarise(weights)
        self._network.load(weights)
        results = json.loads((folder / summary.FILE).read_text())
        return Result(self._network.module.eval(), results)

    def _save(self, weights: Weights) -> None:
        """Write a copy that needs neither the database nor the checkpoints."""
        run, schema = self._run, self._spec.schema
        with self._saving.timed():
            threshold = None
            if schema and schema.task == "anomaly":
                threshold = anomaly.threshold(self._histograms(weights))
                save_schema(run.store.folder, schema.model_copy(update={"threshold": threshold}))
            save_model(run.store.folder, run.model.layout, weights, threshold=threshold)
            self._best.save()

    def _save_graph(self, weights: Weights) -> None:
        """Store a user's own model as a graph, which is checked on these weights."""
        if not (self._keeps_graph and self._spec.schema):
            return
        from fedmq.models.exporting.storing import checked_graph

        tensors = self._run.model.layout.tensors_of(weights)
        graph = checked_graph(self._spec.task.model, self._spec.schema, tensors)
        save_graph(self._run.store.folder, graph)
        self._keeps_graph = graph is not None

    def _histograms(self, weights: Weights) -> list[Sequence[int]]:
        """The devices' histograms of anomaly scores, or with none that of the validation data."""
        histograms = [result.anomaly_scores for result in self._run.evaluation.results.values()]
        if not any(histograms) and self._spec.validation:
            return [anomaly.histogram(self._anomaly_scores(weights, self._spec.validation))]
        return [*histograms]

    def _anomaly_scores(self, weights: Weights, data: Dataset) -> Array:
        trainer = TorchTrainer(self._spec.task, data, self._run.settings.device)
        return np.nan_to_num(anomaly.anomaly_scores(trainer.outputs(weights, data), data))

    def _test(self, weights: Weights) -> None:
        if test := self._spec.test:
            with self._testing.timed():
                self._test_score = Evaluator(self._network, test).score(weights)
                if isinstance(test, Unlabelled) and test.is_anomaly is not None:
                    scores = self._anomaly_scores(weights, test)
                    self._roc_auc = anomaly.roc_auc(scores, test.is_anomaly)

    def _summarise(self, weights: Weights) -> None:
        run, tested, has_auc = self._run, self._test_score, self._roc_auc is not None
        best, evaluations = self._best.record, run.evaluation.results
        kept_round = best.round if best and weights is self._best.weights else None
        if kept_round:  # the devices scored other models, unless they were handed this one
            evaluations = {
                k: each for k, each in evaluations.items() if each.round > run.state.round
            }
        devices = pooled(evaluations)
        with self._summarising.timed():
            found = {
                "test_accuracy": self._roc_auc if has_auc else tested and tested.accuracy,
                "test_balanced_accuracy": tested.balanced if tested else None,
                "test_metric": "ROC AUC" if has_auc else None,
                "model_round": kept_round,
                **self._described,
                **({"best_round": best.round, "best_accuracy": best.accuracy} if best else {}),
                **(devices.summary() if devices else {}),
                **self._own_metrics(weights),
                **self._detector(weights),
                **self._caveats(),
            }
            summary.write_summary(
                run.store.folder,
                run.store.database,
                found,
                model_bytes=run.model.layout.dense_bytes,
                evaluations=evaluations,
                is_endless=run.settings.rounds is None,
            )

    def _detector(self, weights: Weights) -> dict[str, object]:
        is_detector = self._spec.schema and self._spec.schema.task == "anomaly"
        histograms = self._histograms(weights) if is_detector else []
        threshold = anomaly.threshold(histograms)
        return {"detector": anomaly.spread(histograms, threshold)} if threshold else {}

    def _caveats(self) -> dict[str, object]:
        """How many examples the test score is from, and whether the ε is only simulated."""
        found: dict[str, object] = {}
        if self._spec.test:
            found["test_examples"] = len(self._spec.test)
        if self._run.settings.epsilon:
            found["epsilon_is_simulated"] = is_noise_seeded(self._run.store.database)
        return found

    def _own_metrics(self, weights: Weights) -> dict[str, object]:
        """Every entry that a task's metric gives, if it returns a dict, or a forecast's errors."""
        spec = self._spec
        found = {"test_metrics": self._test_score.metrics} if self._test_score else {}
        if spec.task.metric and spec.validation:
            found["metrics"] = Evaluator(self._network, spec.validation).score(weights).metrics
        if spec.schema and spec.schema.horizon and spec.validation:
            r_squared = Evaluator(self._network, spec.validation).score(weights).accuracy
            found["metrics"] = forecast_errors(spec.schema, spec.validation, r_squared)
            if spec.test and self._test_score:
                r_squared = self._test_score.accuracy
                found["test_metrics"] = forecast_errors(spec.schema, spec.test, r_squared)
        return {key: metrics for key, metrics in found.items() if metrics}
