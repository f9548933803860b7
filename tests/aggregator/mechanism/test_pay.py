"""What is paid, in which units, and out of which purse."""

import pytest
from support import digits, entries, tiny

from fedmq.reporting import audit
from fedmq.runtime import tuning
from fedmq_shared import payoff
from fedmq_shared.protocol.messages import RewardTerms

FLEET = {"clients": 8, "rounds": 20}


def paid(result):
    return sum(client["paid"] for client in result.summary["clients"])


def test_costs_are_linear_or_the_papers():
    assert payoff.costs(2.0, 2_000_000, 3.0, 40.0) == (1.5, 20)
    assert payoff.costs(None, 2_000_000, 3.0, 2.0) == pytest.approx((2 / 3 * 2, 2))


def test_the_bonus_follows_the_gain_except_in_the_papers_units():
    terms = RewardTerms(0.5, 0.3, 0.2, 2.0, 0.5)
    assert [payoff.bonus(terms, 0.25, gain) for gain in (0, 3)] == [0, 0.75]
    assert payoff.bonus(terms, 0.9, 3) == 0
    assert payoff.bonus(terms._replace(round_seconds=None), 0.25, 0) == 0.5
    assert payoff.pay(0.5, 2.0, 0.6) - payoff.cost(0.3, 0.2, 1.0, 2.0) == pytest.approx(0.9)


def test_fairness():
    assert [audit.fairness(pays) for pays in ([2, 2], [5, 0, 0, -1], [1, 3])] == [1, 0.25, 0.8]


def test_with_no_price_hardly_anyone_works():
    rounds = digits(**FLEET, alpha=0, alpha_step=0).simulate().summary["rounds"]
    assert {row["alpha"] for row in rounds} == {0}
    assert sum(len(row["joined"]) for row in rounds[10:]) < 0.15 * 8 * 10


@pytest.mark.parametrize("clients", [1, 2])
def test_a_tiny_fleet_trains_in_nearly_every_round_unless_it_is_unpaid(clients):
    def rounds_with_work(**settings):
        fleet = digits(clients=clients, rounds=30, local_epochs=1, **settings)
        return sum(bool(row["joined"]) for row in fleet.simulate().summary["rounds"])

    assert rounds_with_work() >= 29 and rounds_with_work(mode="sync") >= 27
    assert rounds_with_work(alpha=0, alpha_step=0) <= 6


def test_a_tight_budget_is_held_with_no_debt(tmp_path):
    result = digits(clients=8, rounds=40, local_epochs=1, budget=12_000, out=tmp_path).simulate()
    assert sum(row["bytes"] for row in result.summary["rounds"][10:]) < 30 * 12_000
    ledger = entries(tmp_path)
    assert min(entry.pay for entry in ledger) == 0 < sum(entry.charge for entry in ledger)


def test_a_purse_is_paced_and_never_passed(tmp_path):
    purse = 0.3 * paid(digits(**FLEET).simulate())
    result = digits(**FLEET, purse=purse, out=tmp_path).simulate()
    assert 0.7 * purse < paid(result) <= purse
    ledger = entries(tmp_path)
    assert sum(entry.pay for entry in ledger if entry.round > 10) > 0.1 * purse
    assert not any(entry.charge for entry in ledger)  # all that was offered was paid


def test_a_purse_also_bounds_a_users_own_reward_rule(tmp_path):
    (tmp_path / "rule.py").write_text("def lavish(contribution):\n    return 4.0\n")
    result = tiny(purse=10, reward=f"{tmp_path}/rule.py:lavish").simulate()
    assert paid(result) == pytest.approx(10) and paid(result) <= 10


def test_a_rule_that_pays_by_weight_pays_no_more_for_short_work(tmp_path):
    (tmp_path / "rule.py").write_text(
        "def by_data(contribution):\n    return contribution.weight\n"
    )
    tiny(rounds=8, reward=f"{tmp_path}/rule.py:by_data", out=tmp_path / "run").simulate()
    trials = [entry for entry in entries(tmp_path / "run") if entry.work < 1]
    assert [entry.pay for entry in trials] == pytest.approx([1 / 3] * 3)


def test_prices_and_the_purse_can_be_tuned(tmp_path):
    changes = {"alpha": 2, "beta": 0.7, "gamma": 0.1, "purse": 1e6}
    with tiny(rounds=8, out=tmp_path).simulation() as simulation:
        simulation.clock.at(1.0, lambda: tuning.request(tmp_path, changes))
        rounds = simulation.run().summary["rounds"]
    assert (2, 0.7, 0.1) in [(row["alpha"], row["beta"], row["gamma"]) for row in rounds]


def test_the_rise_of_beta_is_charged_on_the_bytes_that_were_counted(tmp_path):
    (tmp_path / "rule.py").write_text("def lavish(contribution):\n    return 1000.0\n")
    settings = {"rounds": 8, "budget": 1000, "codec": "dense"}
    rich = tiny(**settings, reward=f"{tmp_path}/rule.py:lavish", out=tmp_path / "rich")
    rounds = rich.simulate().summary["rounds"]
    first, *_, last = entries(tmp_path / "rich")
    price = (
        4 * rounds[-1]["alpha"] * (rounds[-1]["beta"] - 0.3) / (2 * 84)
    )  # the model has 84 bytes
    assert first.charge == 0 < last.charge == pytest.approx(price * last.counted_bytes)
    assert last.pay == pytest.approx(1000 - last.charge) and last.counted_bytes > last.bytes_up

    tiny(**settings, out=tmp_path / "poor").simulate()
    last = entries(tmp_path / "poor")[-1]
    assert last.pay == 0 < last.charge == pytest.approx(last.alpha * last.gain + last.bonus)
    assert "verify" in audit.verify(tmp_path / "poor")


def test_a_hard_budget_that_never_binds_changes_nothing():
    def course(**settings):
        rounds = digits(clients=6, rounds=10, slow="2:4", **settings).simulate().summary["rounds"]
        return [(row["joined"], row["accuracy"], row["seconds"]) for row in rounds]

    assert course(budget="10MB", hard_budget=True) == course()
