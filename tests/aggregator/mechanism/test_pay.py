import pytest

from fedmq.reporting.audit import fairness
from fedmq_aggregator.mechanism.units import Units
from fedmq_shared import payoff
from fedmq_shared.protocol.messages import RewardTerms, Telemetry


def test_costs():
    report = Telemetry(1_500_000, 500_000, 3.0, 4.0, 0.5, 0, None, None)
    assert Units(relative=False).costs(report) == pytest.approx((2 / 3 * 2, 2))
    relative = Units(relative=True)
    relative.observe([], [report._replace(transfer_seconds=1.0)])
    assert relative.costs(report) == (2, 1)


def test_pay_and_cost():
    terms = RewardTerms(0.5, 0.3, 0.2, 0.1, 2.0, 0.5)
    assert [payoff.bonus(terms, rate) for rate in (0.25, 0.9)] == [0.6, 0.1]
    assert payoff.pay(0.5, 2.0, 0.6) - payoff.cost(0.3, 0.2, 1.0, 2.0) == pytest.approx(0.9)


def test_fairness():
    assert [fairness(pays) for pays in ([2, 2], [5, 0, 0, -1], [1, 3])] == [1, 0.25, 0.8]
