"""The settings of pay, of prices, and of when a client joins."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from fedmq_shared.config import specs
from fedmq_shared.config.settings.fields import Decay, Duration, Group, Share, Size, Weight, about

DEFAULT_HOLDOUT = 0.15


class Incentives(Group):
    """What an update earns, and which updates are kept out of the model."""

    title = "Pay and screening"

    valuation: Annotated[str, AfterValidator(specs.valuation)] = about(
        "gradient",
        "How an update's gain in model quality (ΔQ) is measured: gradient, accuracy (the "
        "paper's), shapley, off or file.py:factory.",
    )
    reward: Annotated[str, AfterValidator(specs.reward)] = about(
        "standard", "How an update is paid: standard (α·ΔQ + bonus) or file.py:factory."
    )
    units: Literal["relative", "raw"] = about(
        "relative",
        "relative divides gains and costs by their typical recent sizes. raw (the paper's) does "
        "not, and has fines and a flat bonus.",
    )
    screening: bool = about(True, "Keep updates that look harmful or fake out of the model.")
    count_cap: Annotated[float, Field(ge=1)] | None = about(
        None,
        "Distrust a client that claims over this many times the median number of examples. By "
        "default, a large claim counts if the client's update bears it out.",
    )


class Control(Group):
    """Prices, and the budgets that they follow. `fedmq tune` changes them in a run."""

    title = "Prices and budgets"

    alpha: Weight = about(0.5, "The starting α: the pay for each unit of gain ΔQ.")
    beta: Weight = about(0.3, "The starting β: how much transfer time lowers a client's payoff.")
    gamma: Weight = about(0.2, "The starting γ: how much training time lowers a client's payoff.")
    purse: Annotated[float, Field(ge=0, le=1e18)] | None = about(
        None, "The most that the run pays in all. α is paced so that it lasts to the end."
    )
    budget: Size | None = about(
        None,
        "The threshold on load: bytes per round to stay under on average, for all clients in both"
        " directions.",
    )
    hard_budget: bool = about(
        False, "Never pass --budget in any round: admit fewer clients, and pause transfers."
    )
    beta_rule: Literal["raise", "lower"] = about(
        "raise",
        "Whether heavy traffic raises β, which is charged, and lowers α and γ; or only lowers β, as"
        " in the paper.",
    )
    compute_budget: Duration | None = about(
        None, "The CPU time per round to stay under on average, for all clients together."
    )
    alpha_step: Weight = about(
        0.05,
        "How far α rises in a round in which accuracy has fallen, and how fast it follows"
        " participation; 0 holds α still.",
    )
    participation: Share | None = about(
        None,
        "The share of clients that should join a round: α rises while fewer do, and falls while"
        " more do. By default, what the model still needs. With 0, α has no such target.",
    )
    seldom_rate: Share = about(
        0.5, "Offer a bonus to a client that joins less than this share of rounds."
    )
    seldom_bonus: Weight = about(
        3.0, "The paper's λ: the bonus is α·ΔQ times this, times the gap to --seldom-rate."
    )


class Behaviour(Group):
    """When a client joins a round, and what it keeps of the run."""

    title = "Client behaviour"

    policy: Annotated[str, AfterValidator(specs.policy)] = about(
        "dqn",
        "How a client decides to join a round: dqn (it learns to), always, random:P, threshold "
        "(if the pay that it expects covers its cost) or file.py:factory. An aggregator's holds "
        "for clients that name none.",
    )
    min_battery: float | None = about(
        None, "Skip rounds while unplugged with less charge than this, in percent.", ge=0, le=100
    )
    max_temperature: float | None = about(None, "Skip rounds while hotter than this, in °C.")
    daily_bytes: Size | None = about(
        None, "Skip a round that would take the last 24 hours' traffic past this."
    )
    final_model: bool = about(False, "Keep the final model. A personal one is always kept.")
    holdout: Decay | None = about(
        None,
        "The share of its data that a client sets aside, to score the model on. By default none, "
        "or 15% if the run has no validation data or no end, or models are personal.",
    )
    bad: tuple[specs.BadClients, ...] = about(
        (), f"KIND:N makes N clients misbehave: {', '.join(specs.BAD_KINDS)}."
    )
    slow: specs.SlowClients | None = about(
        None, "N:FACTOR makes N clients compute FACTOR times more slowly."
    )

    @property
    def wants_final_model(self) -> bool:
        return self.final_model or bool(self.holdout)
