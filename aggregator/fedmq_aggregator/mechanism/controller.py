"""Steers the terms: α by accuracy, β by communication, γ by compute, the bonus by participation.

Each is an integral controller. Its integral is bounded, and drains to zero once the load is under
its threshold. The terms are a function of the four integrals alone.
"""

import math
from typing import Any, NamedTuple

from fedmq_aggregator.records import Change
from fedmq_shared.config.settings import Control
from fedmq_shared.config.units import format_size
from fedmq_shared.protocol.messages import RewardTerms

AIM = 0.8  # of the budget, since single rounds scatter about the mean
HARD_AIM = 1.5  # of a hard budget: with a short queue, admission always has someone to admit
GROWTH_AIM = 0.5  # of the budget: a load that grows by choice stays well clear of a rise in β
ACCURACY_WINDOW = 5  # rounds over which a fall is measured
ACCURACY_DROP = 0.005  # the least fall that raises α
ALPHA_DECAY = 0.8
BETA_STEP = 0.15  # in a round whose load is twice the aim
GIVE_WAY = 0.5  # how strongly α, γ and the bonus fall while β is raised
GAMMA_STEP = 0.2  # in a round whose CPU time is twice the budget
BONUS_STEP = 0.12  # in a round that falls short by every client
MAX_INTEGRAL = 3.0
MIN_JOINERS = 2
FIRST_BONUS = 1.0  # twice a usual device's costs, so that nearly all join from the start


class Signals(NamedTuple):
    """What the controller is told of one round."""

    accuracy: float | None
    demand: float  # bytes moved, and those that declined clients would have moved
    cpu_seconds: float
    joined: int
    asked: int
    participation: float  # the share of those asked that should join


class RewardController:
    """Moves α, β, γ and the bonus away from their resting values as the signals call for it."""

    def __init__(self, alpha: float, beta: float, gamma: float, control: Control) -> None:
        self._resting = alpha, beta, gamma
        self._control = control
        self._integrals = dict.fromkeys(("accuracy", "communication", "compute", "bonus"), 0.0)
        if control.participation is None:
            self._integrals["bonus"] = FIRST_BONUS
        self._last_demand = 0.0
        self._recent_accuracy: list[float] = []

    @property
    def terms(self) -> RewardTerms:
        (alpha, beta, gamma), control, integrals = self._resting, self._control, self._integrals
        pressure = integrals["communication"]
        if control.beta_rule == "raise":
            beta, coupling = beta + pressure, 1 + GIVE_WAY * pressure
        else:
            beta, coupling = max(0.0, beta - pressure), 1.0
        return RewardTerms(
            alpha / coupling + integrals["accuracy"],
            beta,
            gamma / coupling + integrals["compute"],
            integrals["bonus"] / coupling,
            control.seldom_bonus / coupling,
            control.seldom_rate,
        )

    @property
    def congestion(self) -> float:
        """How far a load over the budget has moved β; 0 while the budget holds."""
        return self._integrals["communication"]

    @property
    def headroom(self) -> float:
        """How many times the last round's load the budget can spare; 0 while β is raised."""
        if self._integrals["communication"]:
            return 0.0
        return GROWTH_AIM * (self._control.budget or math.inf) / max(self._last_demand, 1.0)

    @property
    def is_overloaded(self) -> bool:
        """Whether the load is over the budget although β can rise no further."""
        is_bounded = self._integrals["communication"] >= MAX_INTEGRAL
        return is_bounded and self._last_demand > (self._control.budget or math.inf)

    def adjust(self, signals: Signals) -> list[Change]:
        """Take one round into account, and return each change that it causes."""
        changes = []
        for rule in (self._on_accuracy, self._on_load, self._on_compute, self._on_participation):
            before = self.terms
            reason = rule(signals)
            changes += _changes(before, self.terms, reason)
        return changes

    def retune(self, control: Control) -> list[Change]:
        """Take new thresholds and steps, and return each change that they cause at once."""
        before, self._control = self.terms, control
        return _changes(before, self.terms, "the settings were changed")

    def state_dict(self) -> dict[str, Any]:
        recent = {"last_demand": self._last_demand, "recent_accuracy": self._recent_accuracy}
        return self._integrals | recent

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._integrals = {name: float(state[name]) for name in self._integrals}
        self._last_demand = float(state["last_demand"])
        self._recent_accuracy = list(state["recent_accuracy"])

    def _on_accuracy(self, signals: Signals) -> str:
        if signals.accuracy is None:
            return ""
        window = self._recent_accuracy[-ACCURACY_WINDOW:]
        self._recent_accuracy = [*window, signals.accuracy]
        fall = window[0] - signals.accuracy if window else 0.0
        if fall > ACCURACY_DROP:
            self._integrate("accuracy", self._control.alpha_step)
            return f"accuracy fell {100 * fall:.1f} points in {len(window)} rounds"
        raised = self._integrals["accuracy"]
        self._integrals["accuracy"] = raised * ALPHA_DECAY if raised > 1e-3 else 0.0
        return "accuracy is not falling"

    def _on_load(self, signals: Signals) -> str:
        budget = self._control.budget
        aim = (budget or math.inf) * (HARD_AIM if self._control.hard_budget else AIM)
        # The mean of two rounds, since those who join one round tend to skip the next.
        load = (signals.demand + (self._last_demand or signals.demand)) / 2
        self._last_demand = signals.demand
        step = BETA_STEP * _excess(load, aim)
        self._integrate("communication", step)
        if budget is None:
            return "there is no budget"
        return (
            f"load {format_size(load)} is {'over' if step > 0 else 'under'} "
            f"the aim of {format_size(aim)} for a budget of {format_size(budget)}"
        )

    def _on_compute(self, signals: Signals) -> str:
        budget = self._control.compute_budget
        step = GAMMA_STEP * _excess(signals.cpu_seconds, budget)
        self._integrate("compute", step)
        if budget is None:
            return "there is no compute budget"
        return (
            f"compute {signals.cpu_seconds:.3g} s is {'over' if step > 0 else 'under'} "
            f"its budget of {budget:.3g} s"
        )

    def _on_participation(self, signals: Signals) -> str:
        if not signals.asked:
            return ""
        if signals.participation == 0:
            self._integrals["bonus"] = 0.0
            return "there is no target for participation"
        target = max(signals.participation, min(1.0, MIN_JOINERS / signals.asked))
        shortfall = target - signals.joined / signals.asked
        if shortfall > 0 and (self._integrals["communication"] or self._integrals["compute"]):
            return ""  # a budget outranks participation; the two must not bid against each other
        self._integrate("bonus", BONUS_STEP * shortfall)
        return (
            f"{signals.joined} of {signals.asked} eligible joined, against a target of {target:.0%}"
        )

    def _integrate(self, name: str, step: float) -> None:
        self._integrals[name] = max(0.0, min(self._integrals[name] + step, MAX_INTEGRAL))


def _changes(before: RewardTerms, after: RewardTerms, reason: str) -> list[Change]:
    pairs = zip(RewardTerms._fields, before, after, strict=True)
    return [Change(weight, old, new, reason) for weight, old, new in pairs if old != new]


def _excess(load: float, threshold: float | None) -> float:
    """The relative error: 0 at the threshold, 1 at twice it, −1 with no load or no threshold."""
    return min(load / (threshold or math.inf) - 1, 2.0)
