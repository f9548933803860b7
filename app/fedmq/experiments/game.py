"""The game of one frozen round: its payoffs, equilibria and regrets.

A profile is an integer with a digit for each client's action: skip, train, or train with FedFA.
Where FedFA is no choice, the digits are binary.
"""

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedmq.local.federation import Federation
from fedmq.simulator.simulation import Device, Simulation
from fedmq_aggregator.records import ClosedRound
from fedmq_aggregator.server.run import Run
from fedmq_aggregator.tuning.plan import RoundPlan
from fedmq_aggregator.updates import ClientUpdate, CompressedVector
from fedmq_client.interfaces import Trainer, TrainRequest, shortened
from fedmq_client.policy.learned import FEDFA, TRAIN, DQNPolicy, name_of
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
        always = sum(TRAIN * self.actions**player for player in range(len(self.players)))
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
    games = []

    def after_round(closed: ClosedRound) -> None:
        if closed.row["round"] in freeze:
            games.append(_frozen(simulation, stand_ins))

    with federation.simulation() as simulation:
        simulation.server.run.on_commit.append(after_round)
        simulation.run()
    return games


def _frozen(simulation: Simulation, stand_ins: Sequence[Trainer]) -> Game:
    run, names = simulation.server.run, [device.name for device in simulation.devices]
    plan = run.plan()
    actions = 2 + (plan.fedfa_advantage is not None and stand_ins[0].can_augment)
    news = Announcement(
        *(run.id, 0, "open", plan.number, run.model.version, b"", 0.0, run.state.accuracy or 0.0),
        *(plan.terms, plan.learning_rate, plan.density_up),
        fedfa_advantage=plan.fedfa_advantage if actions > 2 else None,
        time_limit=plan.time_limit,
        epochs=plan.epochs,
    )
    intents = [_intent(device, news) for device in simulation.devices]
    updates = {
        (player, action): _update(run, plan, names[player], trainer, action, intents[player].work)
        for player, trainer in enumerate(stand_ins)
        for action in range(TRAIN, actions)
    }
    payoffs = np.zeros((actions ** len(names), len(names)))
    profiles = itertools.product(range(actions), repeat=len(names))
    for row, choices in zip(payoffs, profiles, strict=True):
        joined = {player: action for player, action in enumerate(choices[::-1]) if action}
        pay = _pay(run, plan, [updates[pair] for pair in joined.items()])
        for player in joined:
            row[player] = pay.get(names[player], 0.0) - intents[player].cost
    learned = sum(intent.action * actions**player for player, intent in enumerate(intents))
    return Game(names, payoffs, learned, actions)


class _Intent(NamedTuple):
    """What a device would choose in a round, and the work and the cost if it joined."""

    action: int
    work: float
    cost: float


def _intent(device: Device, news: Announcement) -> _Intent:
    assert device.app
    client = device.app.client
    policy, workload = client.controller.policy, client.workload(news)
    assert isinstance(policy, DQNPolicy)
    seen = client.controller.observe(news, workload)
    values = policy.values(seen)
    action, best_join = int(np.argmax(values)), TRAIN + int(np.argmax(values[TRAIN:]))
    if seen.short and name_of(best_join, seen) == "train-short":
        return _Intent(action, workload.shortened(news.terms.short_work).work, seen.short.cost)
    return _Intent(action, workload.work, seen.cost)


def _pay(run: Run, plan: RoundPlan, updates: Sequence[ClientUpdate]) -> dict[str, float]:
    """What each sender in good standing would be paid, if these were the round's updates."""
    pipeline, terms, pay = run.pipeline, plan.terms, {}
    sound = [update for update in updates if pipeline.screen.standing(update.client).is_good]
    weighed, carried = pipeline.memory.blend(pipeline.weigh(sound, run.state.example_counts))
    for update, raw_gain in zip(weighed, pipeline.value(weighed, carried), strict=True):
        gain = pipeline.units.gain(raw_gain)
        bonus = payoff.bonus(terms, pipeline.join_rates.rate(update.client), gain)
        pay[update.client] = payoff.pay(terms.alpha, gain, bonus)
    return pay


def _update(
    run: Run, plan: RoundPlan, name: str, trainer: Trainer, action: int, work: float
) -> ClientUpdate:
    settings, rng = run.settings, np.random.default_rng([run.settings.seed, run.state.round])
    config = settings.config._replace(epochs=plan.epochs)
    config = config._replace(augment="fedfa") if action == FEDFA else config
    config = shortened(config, int(trainer.class_counts.sum()), work)
    request = TrainRequest(
        run.model.public, config, plan.learning_rate, {}, rng, threading.Event(), action == FEDFA
    )
    result = trainer.train(request)
    sent = CompressedVector(len(result.delta), result.delta)
    patch = run.model.codec.compress(result.delta, run.model.layout, plan.density_up)
    if patch is not None:
        sent = CompressedVector.of(patch, len(result.delta))
    return ClientUpdate(name, trainer.examples, 0, sent, sent.norm(), result.buffers, work=work)
