"""A device's privacy budget: what each round may spend, and the account of what has been spent.

The account is a Rényi filter. Rounds may be chosen and planned from anything public, as long as the
total stays within a budget that was fixed beforehand.
"""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedmq_client.interfaces import PrivateSteps, examples_per_round
from fedmq_client.privacy.accountant import epsilon_of
from fedmq_client.privacy.store import PrivacyStore
from fedmq_shared.config.presets import PRIVATE
from fedmq_shared.errors import InputError
from fedmq_shared.protocol.messages import PrivacyBudget, TrainConfig, Welcome

log = logging.getLogger("fedmq.client")

NOISE_MULTIPLIERS = np.geomspace(0.3, 3000, 2048).tolist()
MAX_EXTRA_NOISE = 2.0  # over what a whole budget would need; past it, a device joins less often
MARGIN = 0.9999  # a run's budget arrives as a 32-bit float
OWN_RATE_SHARE = 0.5  # of a private run's rate, for a private device in a run that is not


class PrivacyAccount:
    """Plans and charges a device's rounds. With no budget on either side, it stays out of the way.

    `prepare` readies the device for DP-SGD, or raises `InputError` if its model does not allow it.
    With `seeds_noise`, the ε is only simulated.
    """

    def __init__(
        self,
        own: PrivacyBudget | None,
        store: PrivacyStore,
        prepare: Callable[[], None],
        *,
        seeds_noise: bool = False,
    ) -> None:
        self.budget: PrivacyBudget | None = None
        self.seeds_noise = seeds_noise
        self._own = own
        self._store = store
        self._prepare = prepare
        self._plans: dict[tuple[float, int], PrivateSteps] = {}
        store.read()
        self._adopt(None)

    @property
    def spent(self) -> float | None:
        """The ε spent in all runs so far."""
        return self._store.epsilon

    def enter(self, welcome: Welcome) -> None:
        if not welcome.rounds and (self._own or welcome.privacy):
            raise InputError(
                "This run has no end, so no privacy budget could last through it. Give the "
                "aggregator a number of --rounds."
            )
        self._plans.clear()
        self._adopt(welcome.privacy)
        if self.budget is None and self._store.history:
            log.warning(
                "This run is not private, though an earlier one was. --epsilon forbids that."
            )
        if self.budget and (welcome.config.augment != "none" or welcome.config.logit_offset):
            log.warning("FedFA and the logit offset are off here: both mix a device's examples.")

    def recipe(self, welcome: Welcome, learning_rate: float) -> tuple[TrainConfig, float]:
        """How to train. Settings that suit training in the clear would drown in noise."""
        config = welcome.config
        if self.budget is None:
            return config, learning_rate
        config = config._replace(augment="none", logit_offset=False)
        if welcome.privacy:
            return config, learning_rate
        own = {"epochs": PRIVATE["local_epochs"], "batch_size": PRIVATE["batch_size"]}
        config = config._replace(
            **own, optimizer="sgd", momentum=PRIVATE["momentum"], max_steps=None
        )
        return config, OWN_RATE_SHARE * PRIVATE["learning_rate"]

    def plan(self, examples: int, config: TrainConfig, rounds_left: int) -> PrivateSteps | None:
        """A round with the least noise that lets the budget last; None without a budget."""
        if self.budget is None:
            return None
        batch = min(config.batch_size, examples)
        key = batch / examples, max(1, round(examples_per_round(examples, config) / batch))
        if key not in self._plans:
            history = self._store.history
            needed, fresh = (self._least_noise(h, *key, rounds_left) for h in (history, []))
            self._plans[key] = PrivateSteps(min(needed, MAX_EXTRA_NOISE * fresh), *key)
        return self._plans[key]

    def share_left(self, plan: PrivateSteps | None, rounds_left: int) -> float:
        """The share of the remaining rounds that the budget pays for."""
        if plan is None:
            return 1.0
        joins, history = range(1, rounds_left + 1), self._store.history
        return _count_true(joins, lambda n: self._fits(history, plan, n)) / rounds_left

    def charge(self, plan: PrivateSteps) -> None:
        """Add a round to the account, on disk. It must come before the training."""
        history = self._store.history
        if not self._fits(history, plan, 1):
            raise InputError("This round would overspend the privacy budget.")
        assert self.budget
        self._store.add(plan, epsilon_of([*history, plan], self.budget.delta))

    def _adopt(self, asked: PrivacyBudget | None) -> None:
        budgets = [budget for budget in (self._own, asked) if budget]
        self.budget = PrivacyBudget(*map(min, zip(*budgets, strict=True))) if budgets else None
        if self.budget is None:
            return
        self._prepare()
        self._store.claim()
        if history := self._store.history:
            self._store.epsilon = epsilon_of(history, self.budget.delta)

    def _fits(self, history: list[PrivateSteps], plan: PrivateSteps, rounds: int) -> bool:
        assert self.budget
        ahead = plan._replace(steps=plan.steps * rounds)
        spent = epsilon_of([*history, ahead], self.budget.delta)
        return spent <= MARGIN * self.budget.epsilon

    def _least_noise(
        self, history: list[PrivateSteps], rate: float, steps: int, rounds: int
    ) -> float:
        too_little = _count_true(
            NOISE_MULTIPLIERS,
            lambda noise: not self._fits(history, PrivateSteps(noise, rate, steps), rounds),
        )
        return float(NOISE_MULTIPLIERS[min(too_little, len(NOISE_MULTIPLIERS) - 1)])


def _count_true(values: Sequence[Any], holds: Callable[[Any], bool]) -> int:
    """For how many of `values` something holds, given that those come first."""
    return bisect_left(values, True, key=lambda value: not holds(value))
