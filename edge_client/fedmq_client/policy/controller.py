"""The decision to join a round or skip it: the owner's limits first, then the policy."""

import logging
from collections.abc import Callable

import numpy as np

from fedmq_client.device import DailyBytes, DeviceStatus, OwnerLimits
from fedmq_client.policy.baselines import RandomPolicy, ThresholdPolicy
from fedmq_client.policy.costs import CostMeter, Workload
from fedmq_client.policy.interfaces import Bid, LearningPolicy, Observation, Outcome, Policy
from fedmq_client.policy.learned import DQNPolicy
from fedmq_client.policy.worth import Worth
from fedmq_client.state_store import StateStore
from fedmq_shared import payoff
from fedmq_shared.config import specs
from fedmq_shared.protocol.messages import (
    DEFAULT_POLICY,
    Announcement,
    Join,
    RewardTerms,
    Skip,
    SkipReason,
)
from fedmq_shared.state_dict import has_state, pack_state, unpack_state
from fedmq_shared.tensors.packing import Array

log = logging.getLogger("fedmq.client")

RECORD = "run_record"  # the key of the device's costs and gains, among those of its policies


def built_in_policy(spec: str, class_counts: Array, rng: np.random.Generator) -> Policy:
    """The policy that `spec` names. Raises `ValueError` if it is not one of ours."""
    if specs.is_factory(spec):
        raise ValueError("it is not built in")
    kind, _, chance = specs.policy(spec).partition(":")
    if kind == "dqn":
        return DQNPolicy(class_counts, rng)
    return ThresholdPolicy() if kind == "threshold" else RandomPolicy(float(chance or 1))


class ParticipationController:
    """Chooses for one client, and keeps what its policy has learned.

    `policy` is the owner's: a built-in one by name, or an object. With none, it follows the run's.
    """

    def __init__(
        self,
        name: str,
        class_counts: Array,
        policy: Policy | str | None,
        limits: OwnerLimits,
        sensors: Callable[[], DeviceStatus],
        store: StateStore,
        rng: np.random.Generator,
    ) -> None:
        self.sensors = sensors
        self.name = name
        self._class_counts = class_counts
        self._limits = limits
        self._store = store
        self._rng = rng
        # Every policy that has run here keeps its keys, so a run under another one erases nothing.
        self._saved = store.load("policy")
        self._daily = DailyBytes()
        self._daily.by_hour[...] = self._saved.get("daily_bytes", self._daily.by_hour)
        self._counted_bytes = 0
        self._run, self.costs, self._worth = b"", CostMeter(), Worth()
        if RECORD in self._saved:
            record = unpack_state(self._saved.pop(RECORD).tobytes())
            self._run = record["run"]
            self.costs.load_state_dict(record["costs"])
            self._worth.load_state_dict(record["worth"])
        self._followed = DEFAULT_POLICY if policy is None else None
        self._use(DEFAULT_POLICY if policy is None else policy)

    def enter_run(self, run: bytes) -> None:
        """Forget any costs and gains of another run's model."""
        if run != self._run:
            self._run, self.costs, self._worth = run, CostMeter(), Worth()

    def hide_classes(self) -> None:
        """Keep the device's class counts from the policy, whose choices would give them away."""
        if len(self._class_counts) > 1:
            self._class_counts = self._class_counts.sum(keepdims=True)
            if isinstance(self.policy, DQNPolicy):
                self._use(DEFAULT_POLICY)

    def follow(self, spec: str) -> None:
        """Take the run's policy, unless the owner named one."""
        if self._followed in (None, spec):
            return
        self._followed = spec
        self.save()
        try:
            self._use(spec)
            log.info("Following the run's policy, %s.", spec)
        except ValueError:
            log.warning("The run's policy %.80r is unknown here. Using %s.", spec, DEFAULT_POLICY)
            self._use(DEFAULT_POLICY)

    def choose(
        self,
        announcement: Announcement,
        have: int | None,
        bytes_so_far: int,
        workload: Workload,
        privacy_left: float = 1.0,
    ) -> Join | Skip:
        choice: Join | Skip
        if reason := self.limit_reached(bytes_so_far, workload.size):
            choice = Skip(announcement.round, reason)
        else:
            choice = self._ask_policy(self.observe(announcement, workload, privacy_left), have)
            self._worth.add_choice(announcement.terms, joined=isinstance(choice, Join))
        # Two syncs to disk are a third of a small round. Chance needs no record until a clean stop.
        if self._limits.daily_bytes or not isinstance(self.policy, RandomPolicy):
            self.save()
        return choice

    def limit_reached(self, bytes_so_far: int, more_bytes: int) -> SkipReason | None:
        """Which of the owner's limits forbids work that moves so many more bytes, if any does."""
        status = self.sensors()
        self._daily.add(status.hour, bytes_so_far - self._counted_bytes)
        self._counted_bytes = bytes_so_far
        return self._limits.skip_reason(status, self._daily.total(status.hour) + more_bytes)

    def learn(self, outcome: Outcome, work: float) -> None:
        self._worth.add_outcome(outcome, work)
        if isinstance(self.policy, LearningPolicy):
            self.policy.learn(outcome)

    def save(self) -> None:
        state = self.policy.state_dict() if has_state(self.policy) else {}
        if self._limits.daily_bytes:
            state["daily_bytes"] = self._daily.by_hour
        self._saved |= state
        costs, worth = self.costs.state_dict(), self._worth.state_dict()
        record = pack_state({"run": self._run, "costs": costs, "worth": worth})
        self._store.save("policy", self._saved | {RECORD: np.frombuffer(record, np.uint8)})

    def _use(self, policy: Policy | str) -> None:
        if isinstance(policy, str):
            policy = built_in_policy(policy, self._class_counts, self._rng)
        self.policy: Policy = policy
        if has_state(policy):
            policy.load_state_dict(self._saved)

    def observe(
        self, announcement: Announcement, workload: Workload, privacy_left: float = 1.0
    ) -> Observation:
        status, terms = self.sensors(), announcement.terms
        short = workload.shortened(terms.short_work)
        return Observation(
            self.name,
            announcement.round,
            announcement.accuracy,
            terms,
            int(self._class_counts.sum()),
            workload.size,
            status.battery,
            status.temperature,
            self._rng,
            announcement.fedfa_advantage,
            status.plugged_in,
            status.load,
            self.costs.link_speed,
            privacy_left,
            self._worth.expected_gain(workload.work),
            *self._bid(terms, workload),
            self._worth.join_rate,
            self._bid(terms, short) if short.work < workload.work else None,
            workload.slowdown,
        )

    def _bid(self, terms: RewardTerms, workload: Workload) -> Bid:
        gain = self._worth.expected_gain(workload.work)
        offer = payoff.pay(terms.alpha, gain, payoff.bonus(terms, self._worth.join_rate, gain))
        costs = payoff.costs(
            terms.round_seconds, workload.size, workload.transfer_seconds, workload.train_seconds
        )
        charge = terms.byte_price * workload.size * self.costs.size_factor
        cost = payoff.cost(terms.beta, terms.gamma, *costs) + charge
        return Bid(offer, cost if workload.train_seconds else 0.0)

    def _ask_policy(self, seen: Observation, have: int | None) -> Join | Skip:
        action = self.policy.choose(seen)
        values = tuple(self.policy.q_values) if isinstance(self.policy, DQNPolicy) else ()
        if action == "skip":
            return Skip(seen.round, "policy", values)
        advantage = seen.fedfa_advantage
        wanted = action == "train-fedfa" or (action != "train-plain" and (advantage or 0) > 0)
        is_short = action == "train-short" and seen.short is not None
        return Join(seen.round, have, values, wanted and advantage is not None, is_short=is_short)
