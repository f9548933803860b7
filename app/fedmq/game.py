"""The join/skip game of one frozen round: its payoffs, equilibria and regrets.

A profile is an integer with a bit for each client that joins.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedmq.federation import Federation
from fedmq.simulator.simulation import Device, Simulation
from fedmq_aggregator.contribution import Contribution, Delta
from fedmq_aggregator.records import ClosedRound
from fedmq_aggregator.run import Run
from fedmq_client.learned_policy import LearnedPolicy
from fedmq_client.learner import Learner, Lesson
from fedmq_shared import payoff
from fedmq_shared.codec import compress
from fedmq_shared.errors import InputError
from fedmq_shared.tensors import Array

MOST_PLAYERS = 8


@dataclass(frozen=True)
class Game:
    players: Sequence[str]
    payoffs: Array
    """A row for each profile and a column for each player; skipping pays 0."""
    learned: int
    """What the clients' DQNs would choose, without exploring."""

    def temptations(self, profile: int) -> Array:
        """What each player would gain by changing its own choice alone."""
        players = np.arange(len(self.players))
        gains: Array = self.payoffs[profile ^ (1 << players), players] - self.payoffs[profile]
        return np.maximum(gains, 0)

    def equilibria(self) -> list[int]:
        return [p for p in range(len(self.payoffs)) if not self.temptations(p).any()]

    def regrets(self) -> dict[str, float]:
        """The most that any one player could gain; for coin tosses, its mean over all profiles."""
        most = [float(self.temptations(profile).max()) for profile in range(len(self.payoffs))]
        return {"learned": most[self.learned], "always": most[-1], "random": float(np.mean(most))}

    def joiners(self, profile: int) -> list[str]:
        return [name for bit, name in enumerate(self.players) if profile >> bit & 1]


def play(federation: Federation, freeze: Sequence[int]) -> list[Game]:
    """Simulate the federation, and work out the game that follows each of these rounds."""
    settings = federation.settings
    if len(federation.parts) > MOST_PLAYERS or settings.policy != "dqn":
        raise InputError(f"The game takes --policy dqn and at most --clients {MOST_PLAYERS}.")
    # Stand-ins train for the frozen round, so that the run itself goes on undisturbed.
    stand_ins = [member.learner for member in federation.members()]
    games, costs = [], {}

    def after_round(closed: ClosedRound) -> None:
        for entry in closed.entries:
            costs[entry.client] = entry.communication, entry.compute
        if closed.row["round"] in freeze:
            games.append(_frozen(simulation, stand_ins, costs))

    with federation.simulation() as simulation:
        simulation.side.run.on_commit.append(after_round)
        simulation.run()
    return games


def _frozen(
    simulation: Simulation, stand_ins: Sequence[Learner], costs: dict[str, tuple[float, float]]
) -> Game:
    run, names = simulation.side.run, [device.name for device in simulation.devices]
    updates = [_update(run, name, learner) for name, learner in zip(names, stand_ins, strict=True)]
    accounts = [run.books.accounts[name] for name in names]
    payoffs = np.zeros((2 ** len(names), len(names)))
    payoffs[:] = [-payoff.cost(run.terms, *costs.get(name, (1.0, 1.0))) for name in names]
    for profile, row in enumerate(payoffs):
        row *= [profile >> player & 1 for player in range(len(names))]
        paid = [p for p, a in enumerate(accounts) if profile >> p & 1 and a.in_good_standing]
        move = run.settler.move([updates[player] for player in paid], run.settings)
        for player, raw in zip(paid, run.settler.value(move, run.settings), strict=True):
            bonus = payoff.bonus(run.terms, accounts[player].join_rate)
            row[player] += payoff.pay(run.terms, run.settler.scaled(raw, run.settings), bonus)
    learned = sum(_would_join(d, run) << bit for bit, d in enumerate(simulation.devices))
    return Game(names, payoffs, learned)


def _update(run: Run, name: str, learner: Learner) -> Contribution:
    settings, rng = run.settings, np.random.default_rng([run.settings.seed, run.books.round])
    lesson = Lesson(
        run.model.public, settings.recipe, run.learning_rate, {}, rng, threading.Event()
    )
    learned = learner.train(lesson)
    delta = Delta(learned.delta)
    if settings.codec != "dense":
        patch = compress(learned.delta, settings.codec, run.density)
        delta = Delta(patch.values, patch.indices)
    norm = float(np.linalg.norm(delta.values))
    return Contribution(name, learner.examples, 0, delta, norm, learned.extras)


def _would_join(device: Device, run: Run) -> bool:
    policy = device.side and device.side.client.chooser.policy
    assert isinstance(policy, LearnedPolicy)
    skip, join = policy.values(run.terms, run.books.accuracy or 0.0)
    return join > skip
