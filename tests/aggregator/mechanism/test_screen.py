"""The tests that an update's scores must pass."""

import math

import pytest

from fedmq_aggregator.mechanism.scores import UpdateScores
from fedmq_aggregator.mechanism.screen import Standing, Thresholds, rejection_reason

LIMITS = Thresholds(-0.15, -math.inf, -math.inf, 0.0, math.inf, math.inf)


@pytest.mark.parametrize(
    ("descent", "margin", "is_rejected"),
    [(0.7, -0.25, False), (0.3, -0.5, True), (None, -0.25, True), (-0.3, -0.1, False)],
)
def test_a_loss_of_margin_is_forgiven_only_for_a_steeper_fall_in_loss(descent, margin, is_rejected):
    reason = rejection_reason(UpdateScores(descent, margin, 0.0), Standing(), LIMITS)
    assert reason == ("it contradicts the validation labels" if is_rejected else None)
