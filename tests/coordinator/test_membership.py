"""How long rank 0 waits at the end, in a world of simulated ranks and with a simulated clock."""

import pytest

from ranktrack._coordinator.membership import Membership
from ranktrack._model.messages import Join, PollAnswer
from ranktrack._runtime.timeouts import COORDINATOR_QUIET as QUIET

SIZE, LIMIT, POLL = 500, 60, 3


class Ending:
    """Every rank has joined, and rank 0 has just finished. Those from `local` on are on other nodes."""

    def __init__(self, logging=range(SIZE), local=8, joined=SIZE):
        self.dead = set()
        self.now = 100.0
        self.membership = Membership(
            lambda process: process[1] not in self.dead if process[1] < local else None
        )
        for rank in range(joined):
            self.membership.join(rank, Join(f"host{rank // 8}", f"node{rank // 8}", ("space", rank)), 0)
            self.membership.note_batch(rank, 99, has_results=rank in logging)
        self.membership.finish(0)
        self.membership.begin_waiting(self.now)
        self._joined = joined

    def wait(self, does):
        """`does(rank, seconds)` is "finish", "work", "wait" or None. Returns how long rank 0 waited."""
        began = self.now
        while self.now - began < LIMIT and self.membership.should_wait(SIZE, self.now):
            self.now += 0.5
            for rank in set(range(self._joined)) - self.membership.finished - self.dead:
                doing = does(rank, self.now - began)
                if doing:
                    self.membership.note_batch(rank, self.now, has_results=False)
                    self.membership.note_answer(rank, PollAnswer(POLL, doing == "wait", ""), self.now)
                if doing == "finish":
                    self.membership.finish(rank)
        return self.now - began

    def fail(self):
        self.membership.note_fault(POLL, self.now)
        return self

    @property
    def vanished(self):
        return list(self.membership.vanished(self.now))


def test_it_ends_as_soon_as_all_have_finished():
    ending = Ending()
    assert (ending.wait(lambda rank, _: "finish"), ending.vanished) == (0.5, [])
    assert (len(ending.membership.nodes), ending.membership.hosts()[:2]) == (63, ["host0", "host1"])


@pytest.mark.parametrize("others", ["finish", "wait"])
@pytest.mark.parametrize("meanwhile", ["work", None], ids=["answering", "silent"])
@pytest.mark.parametrize("late", [3, 377])
def test_it_waits_for_a_rank_that_has_been_logging(late, meanwhile, others):
    ending = Ending()
    waited = ending.wait(
        lambda rank, seconds: "finish" if seconds >= 40 else meanwhile if rank == late else others
    )
    assert (waited, len(ending.membership.finished)) == (40, SIZE)


def test_ranks_that_wait_in_a_collective_are_not_late():
    ending = Ending()
    assert (ending.wait(lambda rank, _: "wait"), ending.vanished) == (QUIET + 0.5, [])


def test_a_rank_that_never_logged_or_never_joined_is_not_waited_for():
    assert Ending(logging=[0]).wait(lambda rank, _: "work") == QUIET + 0.5
    assert Ending(joined=SIZE - 1).wait(lambda rank, _: "finish") == QUIET + 1


def test_a_rank_on_this_node_that_dies_during_the_wait_has_vanished():
    def does(rank, seconds):
        ending.dead = {5} if seconds >= 7 else set()
        return "work" if rank == 5 else "finish"

    ending = Ending()
    assert (ending.wait(does), ending.vanished) == (7 + QUIET + 0.5, [5])


def test_a_node_that_stays_silent_has_vanished_at_the_limit_but_a_live_process_has_not():
    ending = Ending()
    assert ending.wait(lambda rank, _: None if rank in (2, *range(80, 88)) else "finish") == LIMIT
    assert ending.vanished == list(range(80, 88))


def test_after_a_fault_it_waits_only_for_answers():
    ending = Ending().fail()
    assert (
        ending.wait(lambda rank, seconds: "work" if seconds >= rank / 250 else None),
        ending.vanished,
    ) == (2, [])


def test_after_a_fault_a_dead_rank_is_not_waited_for_and_is_dated_before_the_fault():
    ending = Ending().fail()
    ending.dead = {1}
    assert ending.wait(lambda rank, _: "wait") == 1
    assert ending.membership.vanished(ending.now)[1] < 100


def test_a_rank_that_dies_after_answering_about_a_fault_is_not_blamed():
    ending = Ending().fail()
    ending.wait(lambda rank, _: None if rank == 400 else "work")
    ending.dead = {1, 2}
    assert ending.vanished == [400]
