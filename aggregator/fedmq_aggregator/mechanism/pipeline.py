"""Settles a round: screen, weigh, aggregate, value, pay, and step the model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fedmq_aggregator.aggregation.buffers import mean_buffers
from fedmq_aggregator.aggregation.fedfa import FedFAStatistics
from fedmq_aggregator.aggregation.memory import UpdateMemory
from fedmq_aggregator.aggregation.rules import FedAvg
from fedmq_aggregator.evaluation.step import StepPreview
from fedmq_aggregator.interfaces import (
    AggregationRule,
    Contribution,
    ModelEvaluator,
    RewardRule,
    Valuation,
)
from fedmq_aggregator.mechanism.reward import JoinRates
from fedmq_aggregator.mechanism.scores import PeerScorer, Scorer, ValidationScorer
from fedmq_aggregator.mechanism.screen import Screen
from fedmq_aggregator.mechanism.units import Units
from fedmq_aggregator.mechanism.weighting import Weighting
from fedmq_aggregator.model.global_model import GlobalModel, Step
from fedmq_aggregator.model.momentum import BLIND_MOMENTUM, MomentumSearch
from fedmq_aggregator.records import Entry
from fedmq_aggregator.updates import ClientUpdate, Upload
from fedmq_shared import payoff
from fedmq_shared.config.settings import ServerSettings
from fedmq_shared.protocol.messages import Join, Skip
from fedmq_shared.tensors.layout import Weights
from fedmq_shared.tensors.packing import Array

MAX_REASON = 200
COUNT_TOLERANCE = 0.1  # of the loss, which one step moves this much by chance


class Rules(NamedTuple):
    """The replaceable rules that settle a round: built in, or a user's own."""

    aggregation: AggregationRule
    valuation: Valuation
    reward: RewardRule
    reward_name: str | None  # for the ledger; None for the standard rule


class Settlement(NamedTuple):
    """What became of a round's uploads."""

    entries: list[Entry]  # one for each upload
    step: Step | None  # of the model, if any update was accepted
    examples: float  # behind that step, as far as the clients' counts were believed


class RoundPipeline:
    """The rules that a round's uploads pass through. Each rule owns its state."""

    def __init__(
        self,
        settings: ServerSettings,
        model: GlobalModel,
        evaluator: ModelEvaluator | None,
        rules: Rules,
    ) -> None:
        self.model = model
        self.evaluator = evaluator
        self.aggregation, self.valuation, self.reward, self.reward_name = rules
        scorer: Scorer | None = None
        if history := model.history:
            scorer = ValidationScorer(evaluator, history) if evaluator else PeerScorer(history)
        self.screen = Screen(scorer, is_private=bool(settings.epsilon))
        # Data that lacks a class would find its only owner worthless.
        is_partial = evaluator is not None and not evaluator.has_every_class
        self._values_blindly = is_partial and settings.valuation == "gradient"
        self.takes_mean = isinstance(self.aggregation, FedAvg)
        self.remembers = self.takes_mean and settings.server_momentum is None
        self.memory = UpdateMemory()
        self.weighting = Weighting(settings.count_cap, clip=settings.screening)
        self.units = Units(relative=settings.units == "relative")
        self.join_rates = JoinRates()
        self.fedfa = FedFAStatistics()
        self.momentum_search = None
        if evaluator and settings.server_momentum is None:
            self.momentum_search = MomentumSearch(model, evaluator)

    def settle(
        self,
        round_: int,
        choices: Mapping[str, Join | Skip],
        uploads: Sequence[Upload],
        counts: Mapping[str, int],
        density: float,
        purse: float,
    ) -> Settlement:
        """Settle a round, paying at most `purse`. `counts` has the examples that each claims."""
        # 1. Screen.
        sound = [upload.update for upload in uploads if upload.update]
        self.weighting.observe(sound, self.model.master)
        rejected = self.screen.review(sound, counts)
        # 2. Weigh.
        weighed = self.weigh([u for u in sound if u.client not in rejected], counts)
        self.weighting.remember(weighed)
        self.memory.forget(rejected)
        accepted, carried = self.memory.blend(weighed)
        # 3. Aggregate.
        update = self.aggregation.aggregate(accepted) if accepted else None
        if update is not None and carried is not None:
            update += carried
        buffers = mean_buffers(weighed)
        if update is not None and self.momentum_search:
            self.model.optimizer.momentum = self.momentum_search.choose(update, buffers)
        # 4. Value.
        raw_gains = self.value(accepted, carried)
        reports = {upload.client: upload.telemetry for upload in uploads if upload.telemetry}
        self.units.observe(accepted, raw_gains, [reports[u.client] for u in accepted])
        # 5. Pay.
        self.join_rates.observe(choices)
        worth = {u.client: (u.weight, raw) for u, raw in zip(accepted, raw_gains, strict=True)}
        entries = []
        for upload in uploads:
            if upload.client in rejected:
                upload = replace(upload, verdict="screened", reason=rejected[upload.client])
            entry = self._pay(round_, upload, *worth.get(upload.client, (0.0, 0.0)), purse)
            entries.append(entry)
            purse -= entry.pay
            self._share_statistics(upload)
        # 6. Step.
        step = None
        if update is not None:
            step = self.model.advance(update, buffers, density)
            if self.remembers:
                self.memory.step(weighed)
        return Settlement(entries, step, sum(u.believed_examples for u in accepted))

    def set_validation_aside(self) -> None:
        """Value and step as with no validation data. Screening compares peers, and keeps it."""
        if self.momentum_search:
            self.model.optimizer.momentum = BLIND_MOMENTUM
        self.evaluator = self.momentum_search = None

    def rules(self) -> dict[str, object]:
        """Its rules, by the name that each one's state is stored under."""
        return {
            "screen": self.screen,
            "weighting": self.weighting,
            "valuation": self.valuation,
            "units": self.units,
            "reward": self.reward,
            "join rates": self.join_rates,
            "aggregation": self.aggregation,
            "fedfa": self.fedfa,
            "momentum": self.momentum_search,
        }

    def weigh(
        self, updates: Sequence[ClientUpdate], counts: Mapping[str, int]
    ) -> list[ClientUpdate]:
        """The updates with their weights. A very large count holds unless it clearly does harm."""
        arguments = updates, list(counts.values()), self.model.master.buffers
        trusting = self.weighting.weigh(*arguments, trusting=True)
        capped = self.weighting.weigh(*arguments)
        if [u.weight for u in trusting] == [u.weight for u in capped]:
            return capped
        doubted = self._loss_after(capped)
        is_harmful = not self._loss_after(trusting) <= doubted + COUNT_TOLERANCE * abs(doubted)
        return capped if is_harmful else trusting

    def value(self, updates: Sequence[ClientUpdate], carried: Array | None) -> list[float]:
        """The raw gain of each weighed update."""
        if not updates:
            return []
        preview = None if self._values_blindly else self._preview(updates, carried)
        gains = self.valuation.value(updates, preview)
        return [gain if math.isfinite(gain) else 0.0 for gain in gains]  # a loss can overflow

    def _preview(
        self, updates: Sequence[ClientUpdate], carried: Array | None
    ) -> StepPreview | None:
        if self.evaluator is None:
            return None
        master = self.model.master
        start = Weights(master.vector, master.buffers | mean_buffers(updates), master.frozen)
        return StepPreview(self.evaluator, self.model.optimizer, start, updates, carried)

    def _loss_after(self, updates: Sequence[ClientUpdate]) -> float:
        preview = self._preview(*self.memory.blend(updates))
        return preview.loss([1] * len(updates)) if preview else 0.0

    def _pay(
        self, round_: int, upload: Upload, weight: float, raw_gain: float, purse: float
    ) -> Entry:
        client, terms, update = upload.client, upload.terms, upload.update
        examples, staleness = (update.examples, update.staleness) if update else (0, 0)
        gain = self.units.gain(raw_gain)
        bonus = payoff.bonus(terms, self.join_rates.take_bonus_rate(client), gain)
        costs = self.units.costs(upload.telemetry) if upload.telemetry else (0.0, 0.0)
        if update and upload.verdict == "accepted":
            share = weight * math.sqrt(update.work)  # or a rule would pay more for less work
            contribution = Contribution(client, examples, share, gain, terms.alpha, bonus, *costs)
            earned = self.reward.pay(contribution)
        else:
            bonus = earned = 0.0
        # A device joins before its gain is known, so a charge past its earnings would be a debt.
        charge = min(terms.byte_price * upload.counted_bytes, max(0.0, earned))
        pay = min(earned - charge, max(0.0, purse))
        reported = upload.telemetry._asdict() if upload.telemetry else {}
        return Entry(
            round_,
            client,
            upload.joined,
            upload.verdict,
            upload.reason[:MAX_REASON],
            examples,
            staleness,
            weight,
            raw_gain,
            gain,
            *costs,
            terms.alpha,
            terms.beta,
            terms.gamma,
            bonus,
            pay,
            self.screen.standing(client).reputation,
            reward=self.reward_name,
            augmented=update.augmented if update else None,
            counted_bytes=upload.counted_bytes,
            charge=earned - pay,
        )._replace(**{name: value for name, value in reported.items() if name in Entry._fields})

    def _share_statistics(self, upload: Upload) -> None:
        if upload.verdict == "accepted":
            self.fedfa.add(upload.client, upload.fedfa_statistics)
        elif not self.screen.standing(upload.client).is_good:
            self.fedfa.remove(upload.client)
