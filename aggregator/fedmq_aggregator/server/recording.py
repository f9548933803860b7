"""Writes down a round as it closes: its row of summary.json, and each client's choice."""

from typing import Any, NamedTuple

from fedmq_aggregator.evaluation.federated import PooledScore
from fedmq_aggregator.interfaces import RoundReport
from fedmq_aggregator.mechanism.units import cpu_seconds
from fedmq_aggregator.records import TERM_KEYS, Choice, ClosedRound, by_number
from fedmq_aggregator.server.round import OpenRound
from fedmq_aggregator.state import ServerState
from fedmq_shared.protocol.messages import Join, Skip


class Traffic(NamedTuple):
    """The time and the bytes from one close of a round to the next."""

    seconds: float
    sent: int
    received: int

    @property
    def bytes(self) -> int:
        return self.sent + self.received


def row_of(
    round_: OpenRound,
    traffic: Traffic,
    offline: list[str],
    state: ServerState,
    budget: int | None,
    devices: PooledScore | None,
) -> dict[str, Any]:
    choices = [(name, round_.choices[name]) for name in sorted(round_.choices, key=by_number)]
    return {
        "round": round_.number,
        "seconds": state.seconds,
        "accuracy": state.accuracy,
        "bytes": traffic.bytes,
        "joined": [name for name, choice in choices if isinstance(choice, Join)],
        "augmented": [name for name, c in choices if isinstance(c, Join) and c.augmented],
        "skipped": [name for name, choice in choices if isinstance(choice, Skip)],
        "uploads": sorted(round_.uploads, key=by_number),
        **{key: getattr(round_.plan.terms, key) for key in (*TERM_KEYS, "base_bonus")},
        "balanced_accuracy": state.balanced_accuracy,
        **(devices.summary() if devices else {}),
        "epochs": round_.plan.epochs,
        "budget": budget,
        "cpu_seconds": sum(map(cpu_seconds, round_.costs)),
        "device_seconds": sum(device_seconds(round_).values()),
        **({} if round_.invited is None else {"invited": sorted(round_.invited, key=by_number)}),
        "declined": sorted(round_.declined, key=by_number),
        "offline": offline,
        "failures": round_.failures,
    }


def device_seconds(round_: OpenRound) -> dict[str, float]:
    """All the CPU and transfer time that each device reported in it, also if it skipped."""
    seconds = {client: choice.seconds for client, choice in round_.choices.items()}
    for client, upload in round_.uploads.items():
        if report := upload.telemetry:
            seconds[client] = seconds.get(client, 0) + cpu_seconds(report) + report.transfer_seconds
    return seconds


def report_of(closed: ClosedRound) -> RoundReport:
    """The round as a callback sees it."""
    row, pay = closed.row, {entry.client: entry.pay for entry in closed.entries}
    joined, skipped = tuple(row["joined"]), tuple(row["skipped"])
    return RoundReport(
        row["round"], row["accuracy"], row["seconds"], row["bytes"], joined, skipped, pay
    )


def choices_in(round_: OpenRound) -> list[Choice]:
    """Its own choices, and those for earlier rounds that arrived in it."""
    own = [_choice(name, each, name in round_.declined) for name, each in round_.choices.items()]
    is_metered = round_.plan.is_metered  # which leaves no place for a late join
    return own + [_choice(name, each, is_metered) for name, each in round_.late_choices.items()]


def _choice(client: str, choice: Join | Skip, is_declined: bool) -> Choice:
    q_skip, q_join, q_fedfa = (*choice.values, None, None, None)[:3]
    if isinstance(choice, Skip):
        return Choice(choice.round, client, "skipped", choice.reason, q_skip, q_join, q_fedfa)
    action = "declined" if is_declined else "joined"
    return Choice(choice.round, client, action, "policy", q_skip, q_join, q_fedfa, choice.augmented)
