"""The game of one frozen round: its payoffs, equilibria and regrets.

A profile is an integer with a digit for each client's action: skip, train, or train with FedFA.
Where FedFA is no choice, the digits are binary.
"""

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedmq.local.federation import Federation
from fedmq.simulator.simulation import Device, Simulation
from fedmq_aggregator.records import ClosedRound
from fedmq_aggregator.server.run import Run
from fedmq_aggregator.updates import ClientUpdate, CompressedVector
from fedmq_client.interfaces import Trainer, TrainRequest
from fedmq_client.policy.learned import FEDFA, PLAIN, DQNPolicy
from fedmq_client.policy.pricing import FEDFA_SLOWDOWN, slowed
from fedmq_shared import payoff
from fedmq_shared.config.specs import is_factory
from fedmq_shared.errors import InputError
from fedmq_shared.protocol.messages import Announcement
from fedmq_shared.tensors.packing import Array

MAX_PLAYERS = 8


@dataclass(frozen=True)
class Game:
    """The payoff of every player under every profile."""

    players: Sequence[str]
    payoffs: Array
    """A row for each profile and a column for each player; skipping pays 0."""
    learned: int
    """What the clients' DQNs would choose, without exploring."""
    actions: int = 2

    def temptations(self, profile: int) -> Array:
        """What each player would gain by changing its own choice alone."""
        players = np.arange(len(self.players))
        changes = np.arange(self.actions)[:, None] - self._choices(profile)
        best: Array = self.payoffs[profile + changes * self.actions**players, players].max(0)
        gains: Array = best - self.payoffs[profile]
        return gains

    def equilibria(self) -> list[int]:
        return [p for p in range(len(self.payoffs)) if not self.temptations(p).any()]

    def regrets(self) -> dict[str, float]:
        """The most that any one player could gain; for coin tosses, its mean over all profiles."""
        most = [float(self.temptations(profile).max()) for profile in range(len(self.payoffs))]
        always = sum(PLAIN * self.actions**player for player in range(len(self.players)))
        return {
            "learned": most[self.learned],
            "always": most[always],
            "random": float(np.mean(most)),
        }

    def joiners(self, profile: int) -> list[str]:
        """A star marks those who use FedFA."""
        choices = zip(self.players, self._choices(profile).tolist(), strict=True)
        return [name + "*" * (action == FEDFA) for name, action in choices if action]

    def _choices(self, profile: int) -> Array:
        choices: Array = profile // self.actions ** np.arange(len(self.players)) % self.actions
        return choices


def play(federation: Federation, freeze: Sequence[int]) -> list[Game]:
    """Simulate the federation, and work out the game that follows each of these rounds."""
    settings = federation.settings
    if len(federation.profiles) > MAX_PLAYERS or settings.policy != "dqn":
        raise InputError(f"The game takes --policy dqn and at most --clients {MAX_PLAYERS}.")
    if settings.epsilon or settings.sites:
        raise InputError("The game takes neither --epsilon nor --sites.")
    if settings.reward != "standard" or is_factory(settings.valuation):
        raise InputError("The game takes the standard --reward, and a built-in --valuation.")
    # Stand-ins train for the frozen round, so that the run itself goes on undisturbed.
    stand_ins = [spec.equipment.learner.trainer for spec in federation.client_specs()]
    games, costs = [], {}

    def after_round(closed: ClosedRound) -> None:
        for entry in closed.entries:
            costs[entry.client] = entry.communication, entry.compute
        if closed.row["round"] in freeze:
            games.append(_frozen(simulation, stand_ins, costs))

    with federation.simulation() as simulation:
        simulation.server.run.on_commit.append(after_round)
        simulation.run()
    return games


def _frozen(
    simulation: Simulation, stand_ins: Sequence[Trainer], costs: dict[str, tuple[float, float]]
) -> Game:
    run, names = simulation.server.run, [device.name for device in simulation.devices]
    pipeline, plan = run.pipeline, run.plan()
    terms, advantage = plan.terms, plan.fedfa_advantage
    actions = 2 + (advantage is not None and stand_ins[0].can_augment)
    updates = {
        (name, action): _update(run, name, trainer, action)
        for name, trainer in zip(names, stand_ins, strict=True)
        for action in range(PLAIN, actions)
    }
    payoffs = np.zeros((actions ** len(names), len(names)))
    for row, choices in zip(
        payoffs, itertools.product(range(actions), repeat=len(names)), strict=True
    ):
        joined = {name: action for name, action in zip(names, choices[::-1], strict=True) if action}
        for name, action in joined.items():
            link, compute = costs.get(name, (1.0, 1.0))
            compute = slowed(compute, FEDFA_SLOWDOWN ** (action == FEDFA))
            row[names.index(name)] -= payoff.cost(terms.beta, terms.gamma, link, compute)
        paid = [
            updates[pair] for pair in joined.items() if pipeline.screen.standing(pair[0]).is_good
        ]
        weighed = pipeline.weigh(paid, run.state.example_counts)
        for update, raw_gain in zip(weighed, pipeline.value(weighed), strict=True):
            bonus = payoff.bonus(terms, pipeline.join_rates.rate(update.client))
            gain, bonus, _ = pipeline.granted(update.client, raw_gain, bonus)
            row[names.index(update.client)] += payoff.pay(terms.alpha, gain, bonus)
    news = Announcement(run.id, 0, "open", 0, 0, b"", 0, run.state.accuracy or 0.0, terms, 0, 1)
    news = news._replace(fedfa_advantage=advantage if actions > 2 else None)
    learned = sum(_best_action(d, news) * actions**at for at, d in enumerate(simulation.devices))
    return Game(names, payoffs, learned, actions)


def _update(run: Run, name: str, trainer: Trainer, action: int) -> ClientUpdate:
    settings, rng = run.settings, np.random.default_rng([run.settings.seed, run.state.round])
    plan = run.plan()
    config = settings.config._replace(augment="fedfa") if action == FEDFA else settings.config
    request = TrainRequest(
        run.model.public, config, plan.learning_rate, {}, rng, threading.Event(), action == FEDFA
    )
    result = trainer.train(request)
    sent = CompressedVector(len(result.delta), result.delta)
    patch = run.model.codec.compress(result.delta, run.model.layout, plan.density_up)
    if patch is not None:
        sent = CompressedVector.of(patch, len(result.delta))
    return ClientUpdate(name, trainer.examples, 0, sent, sent.norm(), result.buffers)


def _best_action(device: Device, announcement: Announcement) -> int:
    assert device.app
    controller = device.app.client.controller
    assert isinstance(controller.policy, DQNPolicy)
    return int(np.argmax(controller.policy.values(controller.observe(announcement, 0))))
