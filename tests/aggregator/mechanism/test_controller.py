import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmq_aggregator.mechanism.controller import (
    BETA_STEP,
    MAX_INTEGRAL,
    MAX_LEVEL,
    PriceController,
    Signals,
)
from fedmq_shared.config.loading import resolve

CALM = Signals(accuracy=0.9, demand=0, cpu_seconds=0, supplied=0.4, needed=0.4, paid=1)
LIMITS = {"budget": 100_000, "compute_budget": 10, "participation": 0.4}


def after(*signals, **settings):
    controller, changes = PriceController(resolve(LIMITS | settings)), []
    for signal in signals:
        changes += controller.adjust(signal)
    return controller.prices, changes


def test_load_raises_beta_while_alpha_and_gamma_give_way():
    prices, changes = after(CALM._replace(demand=160_000))  # twice the aim
    step = BETA_STEP
    assert prices == pytest.approx((0.5 / (1 + step / 2), 0.3 + step, 0.2 / (1 + step / 2)))
    assert [change.weight for change in changes] == ["alpha", "beta", "gamma"]
    assert "160.0 kB is over" in changes[1].reason


def test_the_papers_sign_lowers_beta_but_not_under_zero():
    heavy = CALM._replace(demand=10**6, needed=0)
    assert after(*[heavy] * 3, beta_rule="lower")[0] == (0.5, 0, 0.2)


def test_falling_accuracy_raises_alpha():
    prices, (change,) = after(CALM, CALM._replace(accuracy=0.88))
    assert (prices.alpha, change.reason) == (0.55, "the score is worse than 1 round ago")


def test_compute_raises_gamma():
    assert after(CALM._replace(cpu_seconds=20))[0].gamma == pytest.approx(0.4)


def test_alpha_follows_the_supply_of_work_but_not_against_a_budget():
    empty = CALM._replace(supplied=0)
    prices, (change,) = after(empty)
    assert prices.alpha == pytest.approx(0.5 * math.exp(0.4))
    assert change.reason == "0% of the eligible clients joined, and the aim is 40%"
    assert after(CALM._replace(supplied=1))[0].alpha < 0.5
    assert after(empty._replace(cpu_seconds=20))[0].alpha == 0.5


def test_alpha_stays_with_no_target_or_no_step():
    assert after(CALM._replace(supplied=0, needed=0))[0].alpha == 0.5
    assert after(CALM._replace(supplied=0, needed=0.9), alpha_step=0)[0].alpha == 0.5


def test_alpha_does_not_wait_for_a_skip_when_every_client_is_needed():
    alphas = [after(*[CALM._replace(supplied=1, needed=1)] * n)[0].alpha for n in (1, 2, 9)]
    assert alphas == pytest.approx([0.5 * math.e, 2, 2])


def test_only_a_round_that_nobody_joins_takes_alpha_past_its_bound():
    short, empty = [CALM._replace(supplied=0.1)] * 20, CALM._replace(supplied=0)
    assert after(*short)[0].alpha == 2
    assert after(*short, empty, *short)[0].alpha == pytest.approx(2 * math.exp(0.4))
    assert after(*[empty] * 20)[0].alpha == 32


def test_the_purse_outranks_the_need_for_work():
    prices, (change,) = after(CALM._replace(supplied=0, allowance=0.5))
    assert prices.alpha < 0.5 and "purse" in change.reason


SHARES = st.floats(0.01, 1)
SIGNALS = st.builds(
    Signals, SHARES, st.floats(0, 1e12), st.floats(0, 1e9), SHARES, SHARES, st.floats(-1e9, 1e9)
)


@given(st.lists(SIGNALS, max_size=60))
def test_prices_are_bounded_and_the_costs_come_back_to_rest(storm):
    prices, _ = after(*storm)
    assert all(0 <= price <= MAX_LEVEL * (0.5 + MAX_INTEGRAL) for price in prices)
    assert after(*storm, *[CALM] * 80)[0][1:] == (0.3, 0.2)


def test_beta_settles_without_swinging():
    controller, betas = PriceController(resolve(LIMITS)), []
    for _ in range(60):
        demand = 200_000 * np.exp(-controller.prices.beta + 0.3)
        controller.adjust(CALM._replace(demand=demand))
        betas.append(controller.prices.beta)
    assert demand == pytest.approx(80_000, rel=0.01)
    assert np.diff(betas).min() >= 0
