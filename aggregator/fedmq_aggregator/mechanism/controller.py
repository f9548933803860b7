"""Steers the prices: α by the work that is needed and the purse, β by load, γ by compute.

Each is an integral controller with a bounded integral. The terms follow from the integrals alone.
"""

import math
from typing import Any, NamedTuple

from fedmq_aggregator.records import Change
from fedmq_shared.config.settings import Control
from fedmq_shared.config.units import format_size

AIM = 0.8  # of the budget, since single rounds scatter about the mean
HARD_AIM = 1.5  # of a hard budget: with a short queue, admission always has someone to admit
GROWTH_AIM = 0.5  # of the budget: a load that grows by choice stays well clear of a rise in β
ACCURACY_WINDOW = 5  # rounds over which a fall is measured
ACCURACY_DROP = 0.005  # the least fall that raises α
ALPHA_DECAY = 0.8
LEVEL_SPEED = 20.0  # times alpha-step: how far log α moves if all the work is missing
MIN_LEVEL, MAX_LEVEL = 1 / 16, 4.0  # of α, over its start
MAX_IDLE_LEVEL = 64.0  # only a round that nobody joins takes α past MAX_LEVEL
BETA_STEP = 0.15  # in a round whose load is twice the aim
GIVE_WAY = 0.5  # how strongly α and γ fall while β is raised
GAMMA_STEP = 0.2  # in a round whose CPU time is twice the budget
MAX_INTEGRAL = 3.0


class Prices(NamedTuple):
    """The weights of the payoff α·ΔQ − β·C − γ·L."""

    alpha: float
    beta: float
    gamma: float


class Signals(NamedTuple):
    """What the controller is told of one round."""

    accuracy: float | None
    demand: float  # bytes moved, and those that declined clients would have moved
    cpu_seconds: float
    supplied: float | None  # the share of the work on offer that was done; None if none was
    needed: float  # the share that the next round should get; 0 for no target
    paid: float
    allowance: float = math.inf  # what the purse can pay in each round that is left


class PriceController:
    """Moves α, β and γ away from their starting values as the signals call for it."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._integrals = dict.fromkeys(("accuracy", "communication", "compute"), 0.0)
        self._levels: dict[float, float] = {}  # α over its start, by that start, so a new one has 1
        self._last_reset = ""
        self._needed = control.participation or 1.0
        self._last_demand = 0.0
        self._recent_accuracy: list[float] = []

    @property
    def prices(self) -> Prices:
        control, integrals = self._control, self._integrals
        if control.beta_rule == "raise":
            beta, coupling = control.beta + self.congestion, 1 + GIVE_WAY * self.congestion
        else:
            beta, coupling = max(0.0, control.beta - self.congestion), 1.0
        return Prices(
            self._level * (control.alpha / coupling + integrals["accuracy"]),
            beta,
            control.gamma / coupling + self._level * integrals["compute"],  # to count against α
        )

    @property
    def congestion(self) -> float:
        """How far a load over the budget has moved β; 0 while the budget holds."""
        return self._integrals["communication"]

    @property
    def headroom(self) -> float:
        """How many times the last round's load the budget can spare; 0 while β is raised."""
        if self.congestion:
            return 0.0
        return GROWTH_AIM * (self._control.budget or math.inf) / max(self._last_demand, 1.0)

    @property
    def is_overloaded(self) -> bool:
        """Whether the load is over the budget although β can rise no further."""
        is_bounded = self.congestion >= MAX_INTEGRAL
        return is_bounded and self._last_demand > (self._control.budget or math.inf)

    def adjust(self, signals: Signals) -> list[Change]:
        """Take one round into account, and return each change that it causes."""
        changes = []
        for rule in (self._on_accuracy, self._on_load, self._on_compute, self._on_supply):
            before = self.prices
            reason = rule(signals)
            changes += changes_between(before, self.prices, reason)
        return changes

    def retune(self, control: Control) -> None:
        self._control = control

    def reset_alpha(self, request: str | None) -> list[Change]:
        """Take α back to its start. A request with an id does so once, however often it comes."""
        before = self.prices
        if request != self._last_reset:
            self._levels, self._integrals["accuracy"] = {}, 0.0
        if request is not None:
            self._last_reset = request
        return changes_between(before, self.prices, "α was set anew")

    def state_dict(self) -> dict[str, Any]:
        recent = {"last_demand": self._last_demand, "recent_accuracy": self._recent_accuracy}
        alpha = {"levels": self._levels, "needed": self._needed, "last_reset": self._last_reset}
        return self._integrals | recent | alpha

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._integrals = {name: float(state[name]) for name in self._integrals}
        self._last_demand = float(state["last_demand"])
        self._recent_accuracy = list(state["recent_accuracy"])
        self._levels = dict(state.get("levels", {}))  # formats 1 and 2 have neither
        self._needed = float(state.get("needed", self._needed))
        self._last_reset = state.get("last_reset", "")

    @property
    def _level(self) -> float:
        return self._levels.get(self._control.alpha, 1.0)

    def _on_accuracy(self, signals: Signals) -> str:
        if signals.accuracy is None:
            return ""
        window = self._recent_accuracy[-ACCURACY_WINDOW:]
        self._recent_accuracy = [*window, signals.accuracy]
        fall = window[0] - signals.accuracy if window else 0.0
        if fall > ACCURACY_DROP:
            self._integrate("accuracy", self._control.alpha_step)
            return f"the score is worse than {len(window)} round{'s' if window[1:] else ''} ago"
        raised = self._integrals["accuracy"]
        self._integrals["accuracy"] = raised * ALPHA_DECAY if raised > 1e-3 else 0.0
        return "the score is no longer getting worse"

    def _on_load(self, signals: Signals) -> str:
        budget = self._control.budget
        aim = (budget or math.inf) * (HARD_AIM if self._control.hard_budget else AIM)
        # The mean of two rounds, since those who join one round tend to skip the next.
        load = (signals.demand + (self._last_demand or signals.demand)) / 2
        self._last_demand = signals.demand
        step = BETA_STEP * _excess(load, aim)
        if step < 0 and signals.supplied == 0 and self._control.hard_budget and self.congestion > 1:
            step = 1 / 4 - self.congestion  # a queue has wound β up far past where all skip
        self._integrate("communication", step)
        if budget is None:
            return "there is no budget"
        compared = f"{format_size(load)} is {'over' if step > 0 else 'under'}"
        if self._control.hard_budget:
            return (
                f"2-round mean demand (load, plus what declined clients would move) {compared} "
                f"{HARD_AIM} times the hard budget of {format_size(budget)}"
            )
        return f"2-round mean load {compared} {AIM:.0%} of the budget of {format_size(budget)}"

    def _on_compute(self, signals: Signals) -> str:
        budget = self._control.compute_budget
        step = GAMMA_STEP * _excess(signals.cpu_seconds, budget)
        self._integrate("compute", step)
        if budget is None:
            return "there is no compute budget"
        return (
            f"CPU time {signals.cpu_seconds:.3g} s is {'over' if step > 0 else 'under'} "
            f"its budget of {budget:.3g} s"
        )

    def _on_supply(self, signals: Signals) -> str:
        """Raise α while work is missing, as far as the budgets and the purse allow."""
        step, reason = 0.0, ""
        speed = LEVEL_SPEED * self._control.alpha_step
        # While a budget binds, its price sets the supply. The two must not bid against each other.
        is_bound = self.congestion or self._integrals["compute"]
        if signals.needed and signals.supplied is not None and speed and not is_bound:
            # A new target moves α at once, or the supply would lag rounds behind it.
            step = math.log(signals.needed / self._needed)
            step += speed * (self._needed - signals.supplied)
            done = "clients joined" if self._control.participation else "work was taken on"
            reason = f"{signals.supplied:.0%} of the eligible {done}"
            reason += f", and the aim is {signals.needed:.0%}"
            if f"{self._needed:.0%}" != f"{signals.needed:.0%}":
                reason += f" in place of {self._needed:.0%}"
            if signals.needed == 1:  # or α would rise only once work had been lost
                step, reason = speed, "every eligible client is needed"
            self._needed = signals.needed
        paced = -min(speed, 1.0) / 2 * _excess(signals.paid, signals.allowance + 1e-12)
        if signals.allowance < math.inf and (paced < step or not signals.needed):
            step = paced if signals.needed else min(paced, -math.log(self._level))
            reason = (
                f"{signals.paid:.3g} was paid, and the purse has {signals.allowance:.3g} a round"
            )
        level = self._level * math.exp(min(step, math.log(MAX_LEVEL)))
        most = MAX_IDLE_LEVEL if signals.supplied == 0 else max(MAX_LEVEL, self._level)
        self._levels = {self._control.alpha: max(MIN_LEVEL, min(level, most))}
        return reason

    def _integrate(self, name: str, step: float) -> None:
        self._integrals[name] = max(0.0, min(self._integrals[name] + step, MAX_INTEGRAL))


def changes_between(before: Prices, after: Prices, reason: str) -> list[Change]:
    pairs = zip(Prices._fields, before, after, strict=True)
    return [Change(weight, old, new, reason) for weight, old, new in pairs if old != new]


def _excess(load: float, threshold: float | None) -> float:
    """The relative error: 0 at the threshold, 1 at twice it, −1 with no load or no threshold."""
    return min(load / (threshold or math.inf) - 1, 2.0)
