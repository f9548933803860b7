import json
import statistics
from collections import Counter

import numpy as np
import pytest
from support import ROOT, digits, entries, tiny

from fedmq import InputError
from fedmq.experiments.game import Game, play
from fedmq.experiments.stress.expectations import check
from fedmq.experiments.stress.runner import run_scenario
from fedmq.experiments.stress.scenario import Expectation, load_scenario
from fedmq.reporting import audit
from fedmq.runtime import tuning
from fedmq_aggregator.server.admission import RESERVE_BYTES
from fedmq_shared.protocol.messages import CONTROL_BYTES

SCENARIOS = sorted((ROOT / "scripts/stress").glob("*.toml"))


def test_cheats_that_are_forced_to_join_earn_next_to_nothing():
    kinds = ["shifted-labels", "random-labels", "zero", "noise", "echo", "sign-flip"]
    bad = [f"{kind}:1" for kind in kinds]
    forced = {"policy": "always", "alpha_step": 0}  # so that every round's gain has one price
    result = digits(model="cnn", clients=14, rounds=20, bad=bad, **forced).simulate()
    honest = statistics.median(c["paid"] for c in result.summary["clients"][:8])
    assert [c["kind"] for c in result.summary["clients"] if c["paid"] > honest / 4][-1] == "honest"
    assert honest > 0 and result.accuracy > 0.9


def test_a_sign_flipper_among_other_cheats_is_screened(tmp_path):
    bad = ["shifted-labels:2", "noise:1", "sign-flip:1"]
    result = digits(clients=12, rounds=25, local_epochs=1, bad=bad, out=tmp_path).simulate()
    wage = statistics.median(client["paid"] for client in result.summary["clients"][:8])
    own = [entry for entry in entries(tmp_path) if entry.client == "client-11"]
    assert own[0].verdict == "screened" and sum(entry.pay for entry in own) < 0.1 * wage


def verdicts_on_a_cheat_that_mends_after_round_10(folder, seed):
    forced = {"policy": "always", "mode": "sync", "bad": ["sign-flip:1"]}

    def mend(closed):
        if closed.row["round"] == 10:
            simulation.devices[-1].trainer.kind = "honest"

    with digits(clients=6, seed=seed, out=folder, **forced).simulation() as simulation:
        simulation.server.run.on_commit.append(mend)
        simulation.run()
    return [entry.verdict for entry in entries(folder) if entry.client == "client-5"]


def test_a_client_that_mends_its_ways_returns(tmp_path):
    runs = [verdicts_on_a_cheat_that_mends_after_round_10(tmp_path / str(s), s) for s in range(5)]
    assert all(set(run[4:10]) == {"screened"} and "accepted" in run[10:20] for run in runs)
    assert sum(run[15:].count("accepted") for run in runs) >= 11 * len(runs)


@pytest.mark.parametrize("settings", [{"slow": "2:6"}, {"partition": "shards:2"}])
def test_being_slow_or_holding_rare_classes_is_not_punished(tmp_path, settings):
    digits(clients=8, policy="always", rounds=40, out=tmp_path, **settings).simulate()
    ledger = entries(tmp_path)
    for name in {entry.client for entry in ledger}:
        assert statistics.fmean(e.verdict == "accepted" for e in ledger if e.client == name) > 0.8


@pytest.mark.parametrize(("codec", "budget"), [("dense", 9000), ("dense", 70_000), ("auto", 8000)])
def test_a_hard_budget_holds_is_used_and_is_shared(codec, budget):
    settings = {"codec": codec, "budget": budget, "hard_budget": True, "policy": "always"}
    rounds = digits(clients=8, rounds=70, **settings).simulate().summary["rounds"]
    loads = [row["bytes"] / budget for row in rounds]
    assert max(loads) <= 1 and statistics.fmean(loads) >= 0.7
    turns = Counter(name for row in rounds for name in row["uploads"])
    assert len(turns) == 8 and min(turns.values()) >= max(turns.values()) / 2


def test_a_slow_device_gets_as_many_turns_under_a_hard_budget():
    settings = {"budget": 8000, "hard_budget": True, "policy": "always", "slow": "1:3"}
    rounds = digits(clients=8, rounds=50, **settings).simulate().summary["rounds"]
    turns = Counter(name for row in rounds for name in row["uploads"])
    assert len(turns) == 8 and max(turns.values()) - min(turns.values()) <= 1


@pytest.mark.parametrize(("budget", "deadline"), [(6000, 600), (12_000, 3000)])
def test_a_hard_budget_holds_while_paused_devices_ask_again(budget, deadline):
    settings = {"budget": budget, "hard_budget": True, "policy": "always", "deadline": deadline}
    run = digits(clients=3, rounds=10, slow="1:600", mode="sync", **settings)
    rounds = run.simulate().summary["rounds"]
    assert budget - 2 * RESERVE_BYTES < max(row["bytes"] for row in rounds) <= budget


def test_the_least_hard_budget_holds_while_all_say_hello():
    budget = 24 * CONTROL_BYTES + 1000
    rounds = tiny(24, budget=budget, hard_budget=True, rounds=2).simulate().summary["rounds"]
    assert 0.8 * budget < max(row["bytes"] for row in rounds) <= budget


def test_the_codec_tightens_under_a_budget():
    free, tight = (
        digits(clients=6, policy="always", rounds=15, budget=budget).simulate().summary["rounds"]
        for budget in (None, 4000)
    )
    assert tight[-2]["bytes"] < free[-2]["bytes"] / 2


def test_a_threshold_can_be_changed_during_a_run_and_the_reasons_are_kept(tmp_path):
    with tiny(rounds=8, out=tmp_path).simulation() as simulation:
        simulation.clock.at(1.0, lambda: tuning.request(tmp_path, {"compute_budget": "100ms"}))
        rounds = simulation.run().summary["rounds"]
    assert rounds[2]["gamma"] == 0.2 < rounds[-1]["gamma"]
    changes = [c for c in audit.statement(tmp_path)["changes"] if c["weight"] == "gamma"]
    assert "over its budget of 0.1 s" in changes[0]["reason"]


@pytest.mark.parametrize("hard", [False, True])
def test_a_budget_that_cannot_be_met_never_ends_a_run(tmp_path, caplog, hard):
    with tiny(rounds=30, budget="1MB", hard_budget=hard, out=tmp_path).simulation() as simulation:
        simulation.clock.at(1.0, lambda: tuning.request(tmp_path, {"budget": 10}))
        rounds = simulation.run().summary["rounds"]
    assert len(rounds) == 30 and rounds[-1]["budget"] == 10
    assert "least that would do" in caplog.text and "β is at its bound" in caplog.text


def test_equilibria_and_regrets_of_a_game_of_chicken():
    game = Game(["a", "b"], np.array([[0, 0], [2, 0], [0, 1], [-1, -3]]), learned=1)
    assert [game.joiners(profile) for profile in game.equilibria()] == [["a"], ["b"]]
    assert game.regrets() == {"learned": 0, "always": 3, "random": 1.25}


def test_the_game_has_three_actions_where_fedfa_is_a_choice():
    payoffs = np.array([[0, 0], [1, 0], [2, 0], [0, 1], [1, 1], [2, 1], [0, 0], [1, 0], [2, 0]])
    game = Game(["a", "b"], payoffs, learned=4, actions=3)
    assert [game.joiners(profile) for profile in game.equilibria()] == [["a*", "b"]]
    assert game.temptations(game.learned).tolist() == [1, 0]
    (played,) = play(digits(model="cnn", clients=2, rounds=3, samples=100), [3])
    assert played.payoffs.shape == (9, 2) and played.payoffs[1, 0] != played.payoffs[2, 0]


def test_a_frozen_round_has_a_payoff_for_every_profile():
    (game,) = play(tiny(policy="dqn", beta=200, alpha_step=0), [6])
    assert game.payoffs.shape == (8, 3) and np.count_nonzero(game.payoffs) == 12
    assert game.equilibria() == [0] == [game.learned]
    with pytest.raises(InputError, match="at most --clients 8"):
        play(tiny(9, policy="dqn"), [6])


@pytest.mark.parametrize("file", SCENARIOS, ids=lambda file: file.stem)
def test_each_shipped_scenario_passes(file, tmp_path):
    outcomes = run_scenario(load_scenario(file), tmp_path, real=False, overrides={})
    assert outcomes and [text for passed, text in outcomes if not passed] == []


def test_a_scenario_runs_on_real_processes_and_a_given_broker(tmp_path, broker):
    (tmp_path / "a.toml").write_text(
        """
        settings = { model = "mlp", rounds = 30, policy = "always", mode = "sync" }
        devices = [
            { name = "old", watts = 2, policy = "random:0.8", trace = "trace.csv" },
            { name = "new", watts = 2, kind = "zero" },
        ]
        timeline = [{ round = 5, arrive = "new" }, { round = 25, leave = "new" }]
        expect = [
            { metric = "pay", devices = "new", rounds = [5, 24], at_most = 0 },
            { metric = "join_rate", devices = "new", rounds = [1, 4], at_most = 1 },
        ]
        """
    )
    (tmp_path / "trace.csv").write_text("seconds,bandwidth\n0,1Mbit/s")
    scenario, given = load_scenario(tmp_path / "a.toml"), {"broker": str(broker.endpoint)}
    outcomes = run_scenario(scenario, tmp_path, real=True, overrides=given)
    assert outcomes[0].passed and "nothing to measure" in outcomes[1].text
    assert json.loads((tmp_path / "verdicts.json").read_text()) == [
        {"variant": "run", "passed": passed, "text": text} for passed, text in outcomes
    ]
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert any("old-0" in row["skipped"] for row in summary["rounds"])
    assert summary["joules"] > 0 and summary["joules_are_estimates"]
    assert given["broker"] in (tmp_path / "run/settings.toml").read_text()


def test_an_expectation_takes_the_worst_window():
    rounds = [{"bytes": load, "budget": 10} for load in (10, 10, 20, 20, 0, 0)]
    assert check(Expectation(metric="load", at_most=1), rounds, []).passed
    assert check(Expectation(metric="load", window=2, at_most=1), rounds, []) == (
        False,
        "load in rounds 1 to 6, over any 2: 2, at most 1",
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('timeline = [{ round = 5, arrive = "ghost" }]', "no class of devices 'ghost'"),
        ('timeline = [{ round = 5, set = { codec = "dense" } }]', "cannot change during a run"),
        ('timeline = [{ round = 5, bandwith = "1MB/s" }]', "Did you mean 'bandwidth'"),
        ('timeline = [{ round = 500, leave = "pi" }]', "Raise rounds"),
        ('expect = [{ metric = "load" }]', "cannot fail"),
        ("timeline = [{ round = 5 }, { round = 1 }]", r"in table 2 of \[\[timeline"),
        (
            "timeline = [{ round = 5 }, { round = 9 }]\n"
            'variants = [{ name = "a" }, { name = "b", settings = { rounds = 7 } }]',
            r"^Variant 'b': Event 2 \(round 9\): ",
        ),
    ],
)
def test_a_slip_in_a_scenario_is_named_before_it_runs(tmp_path, text, cause):
    (tmp_path / "a.toml").write_text(f'devices = [{{ name = "pi", count = 2 }}]\n{text}')
    with pytest.raises(InputError, match=cause):
        run_scenario(load_scenario(tmp_path / "a.toml"), tmp_path, real=False, overrides={})
