"""Real senders and a real receiver on a real store, with calls that fail when the test says so."""

import contextlib
import random
import time
from collections import defaultdict

import pytest
import torch.distributed as dist

from ranktrack._model.entries import CauseEntry, ConsoleEntry, TextEntry
from ranktrack._model.messages import Finished, NextSteps, Poll, Welcome, decode_messages, encode
from ranktrack._runtime import timeouts
from ranktrack._transport import outbox, receiver, wire
from ranktrack._transport.outbox import Outbox
from ranktrack._transport.receiver import Receiver
from ranktrack._transport.sender import Sender


class Unreliable:
    """A call may fail before or after it takes effect. As on a broken connection, a write may also be lost
    without an error, or arrive much later; the next call then fails.
    """

    def __init__(self, store, draw, rate):
        self._store, self._draw, self.rate = store, draw, rate
        self._delayed, self._is_broken = [], False

    def __getattr__(self, method):
        def call(*arguments):
            if self._delayed and self._draw.random() < 0.1:
                self._delayed.pop()()
            fault = (
                self._draw.choice(["before", "after", "lost", "delayed"])
                if self._draw.random() < self.rate
                else None
            )
            if self._is_broken or fault == "before":
                self._is_broken = False
                raise RuntimeError("broken")
            if fault in ("lost", "delayed") and method in ("set", "multi_set"):
                self._is_broken = True
                if fault == "delayed":
                    self._delayed.append(lambda: getattr(self._store, method)(*arguments))
                return None
            result = getattr(self._store, method)(*arguments)
            if fault:
                raise RuntimeError("broken")
            return result

        return call


class Job:
    def __init__(self, store, size, failure_rate=0.0, seed=0):
        self.draw, self.requests, self.received = random.Random(seed), [], defaultdict(list)
        self.outboxes = {rank: Outbox(pytest.fail) for rank in range(1, size)}
        self.senders = {r: Sender(r, size, f"node{r // 8}", box) for r, box in self.outboxes.items()}
        self.receiver = Receiver(size, "node0", self.requests)
        self._stores = [Unreliable(store, self.draw, failure_rate) for _ in range(size)]

    def tick(self, take=True, is_closed=False):
        with contextlib.suppress(RuntimeError):
            self.receiver.exchange(self._stores[0], is_closed=is_closed, may_have_lost_writes=True)
        for rank, sender in self.senders.items():
            with contextlib.suppress(RuntimeError):
                sender.exchange(self._stores[rank], may_have_lost_writes=True)
        for rank, batch in self.receiver.take() if take else ():
            self.received[rank] += decode_messages(batch)

    def tick_until_all_arrived(self):
        for _ in range(500):
            self.tick()
            asked = all(len(sender.requests) == len(self.requests) for sender in self.senders.values())
            if asked and all(box.confirmed == box.end for box in self.outboxes.values()):
                return
        pytest.fail("not everything arrived")


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(timeouts, "STORE_RESEND", 0)
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def text(content):
    return TextEntry("name", content, 0.0)


@pytest.mark.parametrize(("size", "failure_rate"), [(600, 0), (300, 0.02), (5, 0.3)])
@pytest.mark.slow
def test_every_message_and_request_arrives_once_and_in_order(store, monkeypatch, size, failure_rate):
    monkeypatch.setattr(wire, "frame_bytes", lambda world_size: 300)
    job, sent = Job(store, size, failure_rate), defaultdict(list)
    for tick in range(3000 // size):
        for rank, box in job.outboxes.items():
            for _ in range(job.draw.randrange(3) if size > 5 or tick % 10 == 0 else 0):
                sent[rank].append(text(f"{rank} {len(sent[rank])}".ljust(job.draw.choice([1, 1, 700]))))
                box.put(sent[rank][-1])
        if tick < 20:
            job.requests.append(Welcome(str(tick)))
        job.tick()
    job.tick_until_all_arrived()
    assert job.received == sent
    assert all(list(sender.requests) == list(enumerate(job.requests, 1)) for sender in job.senders.values())
    leaders = [rank // 8 for rank, sender in job.senders.items() if sender.leads_node]
    assert leaders == list(range(1, (size + 7) // 8))


def test_a_message_and_a_request_may_be_larger_than_the_store_takes(store):
    job, large = Job(store, 2), "x" * (20 << 20)
    job.outboxes[1].put(text(large))
    job.requests.append(NextSteps({large: 1}))
    job.tick_until_all_arrived()
    assert (job.received[1], list(job.senders[1].requests)) == ([text(large)], [(1, NextSteps({large: 1}))])


@pytest.mark.slow
def test_rank_zero_holds_a_bounded_amount_while_it_is_busy_and_gets_the_rest_later(store, monkeypatch):
    monkeypatch.setattr(receiver, "MAX_WAITING_BYTES", 50_000)
    monkeypatch.setattr(wire, "frame_bytes", lambda world_size: 4000)
    job = Job(store, 200)
    for box in job.outboxes.values():
        box.put(text("x" * 10_000))
    for _ in range(20):
        job.tick(take=False)
    assert sum(box.confirmed > 0 for box in job.outboxes.values()) < 10
    job.tick_until_all_arrived()
    assert list(job.received.values()) == [[text("x" * 10_000)]] * 199


def test_a_restarted_job_believes_nothing_that_the_one_before_left_in_the_store(store):
    old = Job(store, 3)
    old.requests += [Welcome("old"), Poll(wants_stack=True)]
    old.tick_until_all_arrived()
    old.outboxes[1].put(text("old"))
    old.tick()
    old.tick(is_closed=True)

    new = Job(store, 3, seed=1)
    new.outboxes[1].put(text("new"))
    new.senders[1].exchange(store)  # before its own rank 0 is up
    assert not new.senders[1].has_joined
    new.requests.append(Welcome("new"))
    new.tick_until_all_arrived()
    old.senders[2].exchange(store)
    assert (new.received, list(new.senders[1].requests)) == ({1: [text("new")]}, [(1, Welcome("new"))])
    assert (new.senders[1].board_is_closed, old.senders[2].board_is_closed) == (False, True)


def test_nothing_is_acknowledged_once_rank_zero_has_closed(store):
    job = Job(store, 2)
    job.requests.append(Welcome("run"))
    job.tick_until_all_arrived()
    job.outboxes[1].put(text("late"))
    for _ in range(3):
        job.tick(is_closed=True)
    assert (job.received, job.outboxes[1].confirmed, job.receiver.present) == ({}, 0, {1})
    job.senders[1].say_goodbye(store)
    job.receiver.exchange(store, is_closed=True)
    assert job.receiver.present == set()


def test_a_full_outbox_drops_console_text_first_then_records_and_never_a_traceback(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BYTES", 10_000)
    warnings = {}
    box, line, record = (
        Outbox(lambda text, topic: warnings.update({topic: text})),
        ConsoleEntry("stdout", "x" * 5000, 0.0),
        text("x" * 5000),
    )
    cause = CauseEntry("failed", "boom", 0.0)
    for message in [line] * 5 + [record] * 5 + [cause]:
        box.put(message)
    assert decode_messages(box.take(10**6)) == [line, line, record, record, cause]
    assert len(warnings) == 2


def test_a_rank_of_another_job_leaves_a_slot_alone_that_is_in_use(store):
    job = Job(store, 2)
    job.requests.append(Welcome("run"))
    job.tick_until_all_arrived()
    job.outboxes[1].put(text("own"))
    job.senders[1].exchange(store)
    Sender(1, 2, "node", Outbox(pytest.fail)).exchange(store)
    job.receiver.exchange(store)
    assert [decode_messages(batch) for _, batch in job.receiver.take()] == [[text("own")]]


def test_a_card_counts_once_until_it_is_withdrawn_and_never_after_a_restart(store, monkeypatch):
    job = Job(store, 40)

    def heard(receiver):
        for _ in range(4):
            receiver.exchange(store)
        return [(rank, decode_messages(batch)) for rank, batch in receiver.take()]

    cards = job.senders[39].cards
    cards.write(encode([text("here")]))
    cards.post(store)
    with monkeypatch.context() as patch:
        patch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
        assert heard(Receiver(40, "node", [])) == []
    with monkeypatch.context() as patch:
        patch.setattr("ranktrack._transport.cards._process_began", lambda: time.time() + 1)
        assert heard(Receiver(40, "node", [])) == []
    assert heard(job.receiver) == [(39, [text("here")])]
    cards.withdraw(store)
    assert heard(job.receiver) == [(39, [Finished()])]
