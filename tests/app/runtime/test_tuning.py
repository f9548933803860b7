from support import tiny

from fedmq.runtime import tuning


def test_a_budget_that_format_1_stored_as_typed_keeps_its_meaning(tmp_path):
    def budget_of_round(number):
        return tiny(rounds=number, out=tmp_path).simulate().summary["rounds"][-1]["budget"]

    assert budget_of_round(1) is None
    (tmp_path / tuning.FILE).write_text('budget = "200kb"')
    assert budget_of_round(2) == 200_000
    tuning.request(tmp_path, {"alpha_step": "0.1"})
    assert budget_of_round(3) == 200_000
    tuning.request(tmp_path, {"budget": "200kb"})
    assert budget_of_round(4) == 25_000
    tuning.request(tmp_path, {"budget": "none"})
    assert budget_of_round(5) is None


def test_the_starting_alpha_resets_the_steered_one_once(tmp_path):
    def alpha_of_round(number):
        return tiny(rounds=number, out=tmp_path).simulate().summary["rounds"][-1]["alpha"]

    assert alpha_of_round(4) != 0.5
    for number in (5, 8):
        tuning.request(tmp_path, {"alpha": 0.5})
        assert alpha_of_round(number) == 0.5
        assert alpha_of_round(number + 1) != 0.5  # a restart applies the file again
        tuning.request(tmp_path, {"gamma": 0.1})
        assert alpha_of_round(number + 2) != 0.5


def test_a_scenario_resets_alpha_each_time_that_it_sets_it():
    with tiny(rounds=7).simulation() as simulation:
        server = simulation.server
        server.run.on_commit.append(
            lambda closed: closed.row["round"] % 3 or server.retune({"alpha": 0.5})
        )
        rounds = simulation.run().summary["rounds"]
    assert [row["round"] for row in rounds if row["alpha"] == 0.5] == [1, 4, 7]
