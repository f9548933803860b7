"""Decides how many passes over its data a device makes for each upload, and at what rate."""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from fedmq_aggregator.state import ClientRecord
from fedmq_shared.config.settings import ServerSettings

USUAL_STEPS = 30  # of a round that the default learning rate suits
EARLY_STEPS, MAX_EARLY_EPOCHS = 100, 3.0
MAX_MUON_EPOCHS = 5.0


class LocalWork(NamedTuple):
    """A round's epochs, and the factor on its learning rate that goes with them."""

    epochs: float
    rate_factor: float = 1.0


def local_work(settings: ServerSettings, clients: Iterable[ClientRecord], pace: float) -> LocalWork:
    """More epochs where one takes few steps, since an upload costs the same whatever led to it.

    All devices get the same epochs, so that their updates and their times stay comparable.
    """
    counts = [client.examples / max(1, client.devices) for client in clients if client.examples]
    if settings.fixes_epochs or not counts:
        return LocalWork(settings.local_epochs)
    steps = statistics.median_low(counts) / settings.batch_size
    if settings.optimizer == "muon":  # its steps are of one length, so a few stay on a plateau
        return LocalWork(max(1.0, min(USUAL_STEPS / steps, MAX_MUON_EPOCHS)))
    if settings.compute_budget:
        return LocalWork(1.0)
    epochs = max(1.0, pace * min(EARLY_STEPS / steps, MAX_EARLY_EPOCHS))
    # Many short steps leave less noise in an update than long ones, and noise does not compress.
    surplus = epochs * steps / max(steps, USUAL_STEPS)
    return LocalWork(epochs, 1 / math.sqrt(max(1.0, surplus)))
