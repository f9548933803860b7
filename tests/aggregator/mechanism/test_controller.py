import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmq_aggregator.mechanism.controller import (
    BETA_STEP,
    BONUS_STEP,
    MAX_INTEGRAL,
    RewardController,
    Signals,
)
from fedmq_shared.config.loading import resolve

CALM = Signals(accuracy=0.9, demand=0, cpu_seconds=0, joined=10, asked=10, participation=0.42)
SETTINGS = resolve({"budget": 100_000, "compute_budget": 10, "participation": 0.42})


def at_rest(settings=SETTINGS):
    return RewardController(settings.alpha, settings.beta, settings.gamma, settings)


def after(*signals, settings=SETTINGS):
    controller, changes = at_rest(settings), []
    for signal in signals:
        changes += controller.adjust(signal)
    return controller.terms, changes


def test_load_raises_beta_while_alpha_and_gamma_give_way():
    terms, changes = after(CALM._replace(demand=160_000))  # twice the aim
    step = BETA_STEP
    assert terms[:3] == pytest.approx((0.5 / (1 + step / 2), 0.3 + step, 0.2 / (1 + step / 2)))
    assert [change.weight for change in changes] == ["alpha", "beta", "gamma", "seldom_bonus"]
    assert "160.0 kB is over" in changes[1].reason


def test_the_papers_sign_lowers_beta_but_not_under_zero():
    settings = resolve({"preset": "paper", "budget": 100_000})
    assert after(*[CALM._replace(demand=10**6)] * 3, settings=settings)[0][:3] == (0.5, 0, 0.2)


def test_falling_accuracy_raises_alpha():
    terms, (change,) = after(CALM, CALM._replace(accuracy=0.88))
    assert (terms.alpha, change.reason) == (0.55, "accuracy fell 2.0 points in 1 rounds")


def test_compute_raises_gamma():
    assert after(CALM._replace(cpu_seconds=20))[0].gamma == pytest.approx(0.4)


def test_the_bonus_answers_a_shortfall_but_not_against_a_budget():
    empty = CALM._replace(joined=0)
    assert after(empty)[0].base_bonus == pytest.approx(BONUS_STEP * SETTINGS.participation)
    assert after(empty._replace(demand=10**6))[0].base_bonus == 0


def test_with_no_target_for_participation_there_is_no_base_bonus():
    empty = CALM._replace(joined=0)
    assert after(empty, empty._replace(participation=0))[0].base_bonus == 0
    assert at_rest(resolve({"preset": "paper"})).terms.base_bonus == 0


SIGNALS = st.builds(
    Signals,
    st.floats(0, 1),
    st.floats(0, 1e12),
    st.floats(0, 1e9),
    st.integers(0, 10),
    st.just(10),
    st.floats(0, 1),
)


@given(st.lists(SIGNALS, max_size=60))
def test_weights_are_bounded_and_come_back_to_rest(storm):
    terms, _ = after(*storm)
    assert all(0 <= weight <= 0.5 + MAX_INTEGRAL for weight in terms[:4])
    assert after(*storm, *[CALM] * 80)[0] == at_rest().terms


def test_beta_settles_without_swinging():
    controller, betas = at_rest(), []
    for _ in range(60):
        demand = 200_000 * np.exp(-controller.terms.beta + 0.3)
        controller.adjust(CALM._replace(demand=demand))
        betas.append(controller.terms.beta)
    assert demand == pytest.approx(80_000, rel=0.01)
    assert np.diff(betas).min() >= 0
