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
