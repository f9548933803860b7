"""Updates from a device's own trainer and data."""

from dataclasses import replace

import numpy as np

from fedmq_client.interfaces import PrivateSteps, TrainRequest, examples_per_round, shortened
from fedmq_client.jobs import Job
from fedmq_client.model.local_model import LocalModel
from fedmq_client.own_model.final_model import FinalModel, Keep
from fedmq_client.own_model.learner import Learner
from fedmq_client.own_model.personal import LocalLayers, trained_alone
from fedmq_client.own_model.rollout import Deployment, offer
from fedmq_client.privacy.account import PrivacyAccount
from fedmq_client.sources.interfaces import Assignment, LocalUpdate, Prospects
from fedmq_client.state_store import StateStore
from fedmq_shared.config.settings import DEFAULT_HOLDOUT
from fedmq_shared.protocol.events import Work
from fedmq_shared.protocol.messages import DP_SGD, Announcement, EvalResult, Receipt, Welcome
from fedmq_shared.tensors.layout import Weights


class DeviceSource:
    """An `UpdateSource` that trains, within its privacy budget.

    `keep` takes the final model if it is a personal one, or with `keeps_any` whatever it is. A
    `deployment` is offered every model that comes, the final one too, in place of that.
    """

    def __init__(
        self,
        learner: Learner,
        privacy: PrivacyAccount,
        store: StateStore,
        rng: np.random.Generator,
        keep: Keep,
        *,
        keeps_any: bool,
        deployment: Deployment | None = None,
    ) -> None:
        self.layout = learner.trainer.layout
        self.capabilities: tuple[str, ...] = (DP_SGD,)
        self._learner, self._trainer = learner, learner.trainer
        self._privacy = privacy
        self._store = store
        self._seeds = rng
        self.deployment = deployment
        self._keep = keep
        self._keeps_any = keeps_any
        self._final: FinalModel | None = None
        self._news: Announcement | None = None

    @property
    def examples(self) -> int:
        return self._trainer.examples

    @property
    def spent_epsilon(self) -> float | None:
        return self._privacy.spent

    @property
    def is_private(self) -> bool:
        return self._privacy.budget is not None

    @property
    def least_work(self) -> float:
        if self.is_private:  # its noise is planned for full rounds
            return 1.0
        config, held = self._welcome.config, int(self._trainer.class_counts.sum())
        config = self._news.applied_to(config) if self._news else config
        return min(1.0, config.batch_size / examples_per_round(held, config))

    @property
    def wants_final_model(self) -> bool:
        return self._final is not None and self._final.is_needed

    def initial_weights(self, seed: int) -> Weights | None:
        return self._trainer.initial_weights(seed)

    def enter(self, welcome: Welcome, model: LocalModel) -> None:
        self._privacy.enter(welcome)
        if not self.is_private:
            self._learner.hold_out(welcome.holdout or (DEFAULT_HOLDOUT if self.deployment else 0))
        self._welcome, self._model, self._rng = welcome, model, self._seeds.spawn(1)[0]
        self._layers = LocalLayers(
            self.layout, welcome.config.local_layers, self._store, welcome.run
        )
        is_personal = welcome.config.local_layers or welcome.config.fine_tune
        keep = self._keep if self._keeps_any or is_personal else None
        if self.deployment:
            keep = self._offer_final
        self._final = FinalModel(self._learner, welcome, self._layers, keep)

    def hear(self, announcement: Announcement) -> None:
        self._news = announcement
        if self._final and announcement.phase == "open":
            self._final.observe(announcement)

    def prospects(self, announcement: Announcement, rounds_left: int) -> Prospects:
        if self.is_private:
            plan = self._plan(announcement, rounds_left)
            return Prospects(self._privacy.share_left(plan, rounds_left))
        return Prospects(1.0, self._trainer.can_augment, self._learner.held_out is not None)

    def train(self, assignment: Assignment, rounds_left: int) -> Work:
        announcement = assignment.announcement
        config, rate = self._privacy.recipe(self._welcome, announcement.learning_rate)
        if not self.is_private:
            config = announcement.applied_to(config)
        held = int(self._trainer.class_counts.sum())
        full = examples_per_round(held, config)
        config = shortened(config, held, assignment.workload.work)
        chose_fedfa = assignment.augmented and config.augment == "none"
        request = TrainRequest(
            assignment.weights,
            config._replace(augment="fedfa") if chose_fedfa else config,
            rate,
            assignment.features,
            self._rng,
            self._model.cancelled,
            within_classes=chose_fedfa,
            private=self._plan(announcement, rounds_left),
            seeds_noise=self._privacy.seeds_noise,
            correction=assignment.correction,
        )
        if request.private:
            self._privacy.charge(request.private)
        examples = examples_per_round(held, config)
        model, layers = self._model, self._layers  # a new run may replace them meanwhile
        return Work(
            lambda: replace(
                self._trained(request, assignment, model, layers), work=examples / full
            ),
            examples,
            Job.TRAIN,
        )

    def _trained(
        self, request: TrainRequest, assignment: Assignment, model: LocalModel, layers: LocalLayers
    ) -> LocalUpdate:
        learner, announcement, evaluation = self._learner, assignment.announcement, None
        with learner.in_use:
            if self._welcome.rounds:  # or else the watcher takes in new data
                learner.refresh()
            if not request.private:
                evaluation = self._evaluation(request.weights, announcement.round)
            start = layers.applied_to(request.weights)
            if assignment.version:
                self._offer(start, announcement.round - 1)
            tells_loss = announcement.selects and not request.private
            loss = learner.sample_loss(start, request.rng) if tells_loss else None
            result = self._trainer.train(replace(request, weights=start))
        layers.keep(start, result)
        density = announcement.density
        if density < 1:  # or else the run's rule may need every entry
            density *= assignment.workload.density_share
        encoded = model.encoded(result, density)
        epsilon = self.spent_epsilon if request.private else None
        return LocalUpdate(encoded, self.examples, evaluation, epsilon, loss=loss)

    def score(self, weights: Weights, round_: int) -> EvalResult:
        if self._model.replica.version:
            self.adopt(weights, round_ - 1)
        with self._learner.in_use:
            return self._evaluation(weights, round_) or EvalResult(None, 0, round_)

    def download_bytes(self, announcement: Announcement) -> int:
        return self._model.download_bytes(announcement)

    def adopt(self, weights: Weights, round_: int) -> None:
        """Make the model of a round the device's own, and offer that for its predictions."""
        if not (self.deployment and self._news):
            return
        trainer, config = self._trainer, self._welcome.config
        with self._learner.in_use:
            if self._welcome.rounds:
                self._learner.refresh()
            own = self._layers.applied_to(weights)
            if config.fine_tune:
                state = trainer.state_dict()  # later rounds must not depend on this training
                tuning = config._replace(epochs=config.fine_tune, max_steps=None)
                rng = np.random.default_rng(self._welcome.seed)
                own = trained_alone(trainer, own, tuning, [self._news.learning_rate], rng)
                trainer.load_state_dict(state)
            self._offer(own, round_)

    def _offer(self, own: Weights, round_: int) -> None:
        if self.deployment:
            run, rests = self._welcome.run, bool(self._news and self._news.phase == "resting")
            offer(self.deployment, self._learner, own, run, round_, is_settled=rests)

    def _offer_final(self, own: Weights, *_: object) -> None:
        self._offer(own, self._news.round if self._news else 0)

    def _evaluation(self, weights: Weights, round_: int) -> EvalResult | None:
        """With no final model to wait for, a detector's threshold comes from the rounds."""
        learner = self._learner
        result = learner.score(weights, round_)
        if not self._welcome.rounds:
            result = result._replace(anomaly_scores=learner.histogram(weights))
        return result if learner.held_out or result.anomaly_scores else None

    def finish(self, weights: Weights, origin: Weights | None) -> Work:
        final_model, may_report = self._final, not self.is_private
        assert final_model
        return Work(lambda: final_model.take(weights, origin, may_report=may_report), 0, Job.FINISH)

    def take(self, posted: object) -> Work:
        raise RuntimeError("nothing posts to a device")

    def settle(self, round_: int, receipt: Receipt | None) -> None:
        """A device's trainer has no use for it."""

    def _plan(self, announcement: Announcement, rounds_left: int) -> PrivateSteps | None:
        config, _ = self._privacy.recipe(self._welcome, announcement.learning_rate)
        return self._privacy.plan(int(self._trainer.class_counts.sum()), config, rounds_left)
