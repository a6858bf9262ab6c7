import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktrack._cli.runs import divide_wall_time
from tests.cli.incidents import finding


def stall(began, ended=None):
    return finding(
        began=began, found=began, time=began if ended is None else ended, resolved=ended is not None
    )


def test_a_hang_a_restart_and_a_rewind():
    findings = [stall(10, 15), stall(50), finding("straggler", began=0, found=0, time=0), stall(190)]
    parts = divide_wall_time((0, 200), [(0, 70), (100, 195)], findings, [(12, 50)])
    assert parts == {"training": 10 + 90, "stalls": 5 + 20 + 10, "restarts": 30, "abandoned": 35}


spans = st.lists(st.tuples(st.integers(-5, 45), st.integers(-5, 45)), max_size=5)


@given(st.integers(0, 40), spans, spans, spans)
def test_each_second_counts_once_whatever_the_clocks_say(end, attempts, stalls, abandoned):
    gaps = [(attempts[index - 1][1], attempts[index][0]) for index in range(1, len(attempts))]
    expected = dict.fromkeys(["training", "stalls", "restarts", "abandoned"], 0)
    for second in range(end):
        named = {"restarts": gaps, "stalls": stalls, "abandoned": abandoned}
        inside = [name for name, of_name in named.items() if any(a <= second < b for a, b in of_name)]
        expected[[*inside, "training"][0]] += 1
    assert divide_wall_time(
        (0, end), attempts, [stall(*span) for span in stalls], abandoned
    ) == pytest.approx(expected)
