"""Partitions examples among clients. Each function returns the row numbers of each client."""

import numpy as np

from fedmq_shared.config.specs import Partition
from fedmq_shared.errors import InputError
from fedmq_shared.tensors.packing import Array

DEFAULT_CLIENTS = 10
MIN_EXAMPLES = 2


def partition(
    labels: Array, clients: int, spec: Partition, rng: np.random.Generator
) -> list[Array]:
    needed = clients * max(MIN_EXAMPLES, spec.shards)
    if len(labels) < needed:
        raise InputError(
            f"{len(labels)} training examples are too few for {clients} clients under {spec}; "
            f"it takes {needed}. Lower --clients, or raise --samples."
        )
    if labels.dtype.kind == "f":  # a regression is skewed by the deciles of its labels
        labels = np.searchsorted(np.quantile(labels, np.arange(1, 10) / 10), labels)
    rows = rng.permutation(len(labels))
    if spec.kind == "iid":
        return np.array_split(rows, clients)
    if spec.kind == "shards":
        shards = np.array_split(
            rows[np.argsort(labels[rows], kind="stable")], clients * spec.shards
        )
        drawn = rng.permutation(len(shards)).reshape(clients, -1)
        return [np.concatenate([shards[shard] for shard in own]) for own in drawn]
    return _dirichlet(rows, labels, clients, spec.concentration, rng)


def by_group(groups: Array, clients: int) -> list[Array]:
    """Gives each client a group. Groups are cut up or combined if the counts differ."""
    order = np.argsort(groups, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    if clients <= len(members):
        return [np.concatenate(members[client::clients]) for client in range(clients)]
    counts = map(len, np.array_split(np.arange(clients), len(members)))
    parts = [p for rows, n in zip(members, counts, strict=True) for p in np.array_split(rows, n)]
    if min(map(len, parts)) < MIN_EXAMPLES:
        raise InputError(f"A group is too small to share among {clients} clients. Lower --clients.")
    return parts


def _dirichlet(
    rows: Array, labels: Array, clients: int, concentration: float, rng: np.random.Generator
) -> list[Array]:
    """Splits each class in proportions drawn from Dirichlet(concentration)."""
    owners = np.empty(len(labels), np.intp)
    for label in np.unique(labels):
        members = rows[labels[rows] == label]
        cuts = np.cumsum(rng.dirichlet([concentration] * clients))[:-1] * len(members)
        owners[members] = np.searchsorted(cuts, np.arange(len(members)), side="right")
    counts = np.bincount(owners, minlength=clients)
    while counts[smallest := counts.argmin()] < MIN_EXAMPLES:
        largest = counts.argmax()
        owners[np.argmax(owners == largest)] = smallest
        counts[[smallest, largest]] += 1, -1
    return [np.flatnonzero(owners == client) for client in range(clients)]
