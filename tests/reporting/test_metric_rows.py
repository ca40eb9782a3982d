import pytest

from torchtune_judges.reporting.metric_rows import MetricRow


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("accuracy", "75%"),
        ("length_baseline_accuracy", "75%"),
        ("training_judge/win_rate", "75%"),
        ("rewards/accuracy", "0.75"),
        ("rewards/answer_accuracy", "0.75"),
    ],
)
def test_a_reward_is_no_percentage_whatever_its_name(name, shown):
    assert MetricRow.read(name, {f"eval/{name}": 0.75}) == MetricRow(name, "", shown, "", "", "")
