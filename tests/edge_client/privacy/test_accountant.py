"""The NumPy accountant, against Opacus'."""

import pytest
from opacus.accountants import RDPAccountant

from fedmq_client.interfaces import PrivateSteps
from fedmq_client.privacy.accountant import ORDERS, epsilon_of


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(
    "history",
    [
        [(0.3, 0.5, 1)],
        [(0.3, 1e-4, 1000)],
        [(0.8, 0.004, 100_000)],
        [(1.1, 0.033, 450)],
        [(4.0, 1.0, 30)],
        [(60.0, 0.999, 900)],
        [(3000.0, 0.2, 10)],
        [(1.5, 0.1, 20), (3.0, 1.0, 2), (0.9, 0.01, 300)],
    ],
    ids=str,
)
@pytest.mark.parametrize("delta", [1e-5, 1e-9])
def test_epsilon_agrees_with_opacus(history, delta):
    theirs = RDPAccountant()
    theirs.history = history
    found = epsilon_of([PrivateSteps(*each) for each in history], delta)
    assert found == pytest.approx(theirs.get_epsilon(delta, ORDERS.tolist()), rel=1e-7)
