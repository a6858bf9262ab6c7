"""The rules for `mismatch`, fed by the ranks' real `ConsistencyReporter` with no process between them."""

from types import SimpleNamespace

import pytest
import torch

from ranktrack._diagnosis.rules import consistency, settings
from ranktrack._diagnosis.rules.base import JobState
from ranktrack._diagnosis.rules.consistency import ConsistencyRule
from ranktrack._model import messages
from ranktrack._model.evidence import Fingerprint, ParamValues, Versions
from ranktrack._runtime.warnings import Warnings
from ranktrack._worker.consistency import ConsistencyReporter


class Job:
    def __init__(self, size, per_node=8):
        self.size = size
        self.now = 0.0
        self.rule = ConsistencyRule()
        self._reporters = {}
        self.hosts = {rank: f"node{rank // per_node}" for rank in range(size)}

    def __getitem__(self, rank):
        if rank not in self._reporters:
            placement = SimpleNamespace(rank=rank, world_size=self.size)
            self._reporters[rank] = ConsistencyReporter(placement, Warnings())
            self._reporters[rank].attach(lambda later: self.send(rank, *later()))
        return self._reporters[rank]

    def send(self, rank, *reports):
        for report in messages.decode_messages(messages.encode(reports)):
            self.rule.add(rank, report, self.now)

    def check(self, step, values, key="w"):
        for rank, value in enumerate(values):
            if value is not None:
                self[rank].check_same(key, value, step)

    def params(self, of_rank):
        for rank in range(self.size):
            self[rank].add_params(of_rank(rank))

    def take(self, after=1, final=False):
        self.now += after
        job = JobState(
            world_size=self.size, hosts=self.hosts, now=self.now, wall_time=self.now, is_final=final
        )
        found = self.rule.check(job)
        assert all(each.kind == "mismatch" and each.text.count("\n") <= 3 for each in found)
        assert all(len(each.text) < 600 for each in found)
        return found


def test_the_minority_and_the_first_step_are_named_once_and_resolved_when_they_agree_again():
    job = Job(4)
    job.check(0, [1, 1.0, True, torch.tensor([1])])
    job.check(1, [0.5, 0.5, 0.25, 0.5])
    job.check(2, [1, 2, 3, 4])
    (found,) = job.take()
    assert (found.ranks, found.step, found.key, found.resolved) == ((2,), 1, "w", False)
    assert found.text.startswith(
        "'w' differs on rank 2 (node0) at step 1\n  0.5 on ranks 0, 1, 3; 0.25 on rank 2"
    )
    job.check(3, [1, 2, 3, 4])
    job.check(4, [1, 1, None, 1])
    assert job.take(60) == []
    job.check(5, [float("nan")] * 4)
    (over,) = job.take()
    assert (over.ranks, over.step, over.resolved, over.time) == ((2,), 1, True, found.time)
    job.check(6, [7, 1, 1, 1])
    (again,) = job.take()
    assert (again.ranks, again.step, again.resolved) == ((0,), 6, False)


def test_the_key_that_differed_first_leads():
    job = Job(3)
    job.check(1, [1, 1, 2], "weights")
    job.check(2, [1, 2, 3], "loss scale")
    first, second = job.take()
    assert (first.key, second.key) == ("weights", "loss scale") and first.time < second.time


@pytest.mark.parametrize("values", [[1, 2], [1, 1, 2, 2], [1, 2, 3], [2**60, 2**60 + 1]])
def test_without_a_majority_nobody_is_named(values):
    job = Job(len(values))
    job.check(0, values)
    (found,) = job.take()
    assert found.ranks == () and all(f"{value} on rank" in found.text for value in values)


def test_nobody_is_named_because_the_others_are_late():
    job = Job(7)
    job.check(0, [9, 9, 1])
    assert job.take() == []
    (early,) = job.take(consistency.CALL_TIMEOUT)
    assert early.ranks == () and "nothing from 4 of 7 ranks" in early.text
    job.check(0, [None] * 3 + [1] * 4)
    assert [each.ranks for each in job.take()] == [(0, 1)]


def test_a_call_that_one_rank_skipped_is_judged_at_the_end_and_knows_what_came_after():
    job = Job(5)
    job.check(0, [1, 1, 1, 2, None])
    job.check(1, [1] * 5)
    assert job.take() == []
    assert [(each.ranks, each.resolved) for each in job.take(final=True)] == [((3,), True)]


def test_steps_that_repeat_or_come_round_again_are_not_mixed_up():
    job = Job(3)
    for rank in range(3):
        for value, step in enumerate([0, 0, 1, 2, 0, 1, 2]):
            if (rank, value) != (1, 2):
                job[rank].check_same("w", value, step)
    assert job.take(final=True) == []


def test_a_rank_that_never_calls_costs_bounded_memory_and_hides_nothing(monkeypatch):
    monkeypatch.setattr(consistency, "MAX_BYTES", 20_000)
    rule = consistency.FingerprintCheck()
    for step in range(500):
        for rank in range(4):
            rule.add(rank, Fingerprint("w", (0, step, 0), str(step >= 7 and rank == 2)), 0)
    assert [(each.ranks, each.step) for each in rule.check(JobState(world_size=5))] == [((2,), 7)]
    assert rule.nbytes <= 20_000


def test_a_module_names_its_first_parameter_that_differs_and_ignores_its_buffers():
    def model(rank):
        torch.manual_seed(0)
        made = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))
        made(torch.rand(4, 2) + rank)
        return made

    job = Job(3)
    models = [model(rank) for rank in range(3)]
    job.check(0, models)
    assert job.take() == []
    models[1][1].bias.data[0] = models[1][2].bias.data[0] = 1e-30
    job.check(1, models)
    (found,) = job.take()
    assert found.ranks == (1,) and "the first parameter that differs is 1.bias (2 of 6 do)" in found.text


def test_versions_and_commits_are_compared_once_all_have_come():
    job = Job(6, per_node=2)
    for rank in range(6):
        assert job.take() == []
        values = {"python": "3.11.7", "torch": "2.6" if rank < 2 else "2.7", "cuda": str(rank < 2)}
        job.send(rank, Versions(values | ({} if rank % 2 else {"git_commit": "b" if rank == 4 else "a"})))
    version, commit = job.take()
    assert (version.key, version.ranks, commit.key, commit.ranks) == (
        "versions",
        (0, 1),
        "git_commit",
        (4,),
    )
    assert "2.7 on ranks 2-5; 2.6 on ranks 0, 1\n  also different: cuda" in version.text
    assert job.take(final=True) == []


def test_versions_of_half_the_ranks_name_nobody():
    job = Job(6)
    for rank, version in enumerate(["1", "1", "2"]):
        job.send(rank, Versions({"torch": version}))
    assert [each.ranks for each in job.take(settings.VERSIONS_TIMEOUT)] == [()]


def test_a_package_is_compared_once_all_ranks_have_imported_it():
    job = Job(3)
    for rank in range(3):
        job.send(rank, Versions({"python": "3.11.7"}))
    assert job.take(60) == []
    for rank, version in enumerate(["2.6", "2.7", "2.7"]):
        assert job.take() == []
        job.send(rank, Versions({"torch": version}))
    assert [each.ranks for each in job.take()] == [(0,)]


@pytest.mark.parametrize(("size", "sides"), [(2, "rank 0; 2 on rank 1"), (4, "ranks 0, 1; 2 on ranks 2, 3")])
def test_halves_with_different_versions_and_params_are_described_and_not_named(size, sides):
    job = Job(size)
    for rank in range(size):
        job.send(rank, Versions({"torch": str(1 + 2 * rank // size)}))
    job.params(lambda rank: dict.fromkeys(["lr", "data", "layers"], 1 + 2 * rank // size))
    found = job.take()
    assert [(each.key, each.ranks) for each in found] == [("versions", ()), ("lr", ())]
    assert all(f"1 on {sides}\n" in each.text and "also" not in each.text for each in found)


@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ({"role": "a"}, {"role": "b"}),
        ({"mode": "train"}, {"mode": "eval"}),
        ({"is_rollout": False}, {"is_rollout": True}),
        ({"pp_rank": 0}, {"pp_rank": 1}),
        ({"lr": 0.1}, {}),
    ],
)
def test_a_rank_with_another_job_may_have_other_params(size, usual, other):
    job = Job(size)
    job.params(lambda rank: other | {"batch_size": 256} if rank == 1 else usual | {"batch_size": 8})
    assert job.take(final=True) == []


def test_a_rank_that_differs_from_the_others_with_its_job_is_named():
    job = Job(8)
    job.params(lambda rank: {"stage": rank // 4, "lr": 1 + (rank == 5)})
    assert [each.ranks for each in job.take()] == [(5,)]


@pytest.mark.parametrize("odd", range(4))
def test_params_in_which_one_rank_differs_are_one_finding_until_all_change_them(odd):
    job = Job(4)
    job.params(lambda rank: {"rank": rank, "opt.lr": 1 + (rank == odd), "batchSize": 8 << (rank == odd)})
    (found,) = job.take()
    assert (found.key, found.ranks) == ("opt.lr", (odd,))
    assert f"; 2 on rank {odd}\n  also different: batchSize" in found.text
    job.params(lambda rank: {"opt.lr": 5})
    assert job.take() == []
    job.params(lambda rank: {"batchSize": 5})
    assert [(each.key, each.resolved) for each in job.take()] == [("opt.lr", True)]


@pytest.mark.parametrize(("size", "per_node"), [(2, 2), (3, 2), (4, 4), (10, 8), (32, 8)])
def test_params_that_differ_by_design_are_no_finding(size, per_node):
    def of_rank(rank):
        node, local = divmod(rank, per_node)
        return {
            "rank": rank,
            "local_rank": local,
            "device": f"cuda:{local}",
            "gpu": local,
            "nodeRank": node,
            "seed": 42 + rank,
            "out": f"out/{rank}",
            "is_main": rank == 0,
            "is_last": rank == size - 1,
            "quiet": local > 0,
            "print_every": 10 if rank == size - 1 else 0,
            "num_batches": 99 if rank == size - 1 else 100,
            "log_level": 30 if rank else 20,
            "eval_batch_size": 0 if rank else 8,
            "folder": f"runs/2026-01-02_10-11-1{int(rank == 1)}",
            "lr": 1.0 if rank == 1 else 1,
            "url": "https://a:pw@b" if rank == 1 else "https://a:***@b",
            **({"only_some": rank == 1} if rank else {}),
        }

    job = Job(size, per_node)
    job.params(of_rank)
    for rank in range(size):
        job[rank].add_params({"lr": 0.1})
        assert job.take(60) == []
    assert job.take(final=True) == []


def test_a_param_is_compared_among_other_names_at_any_length_and_keeps_its_own_finding():
    job = Job(4)
    job.params(lambda rank: {f"of{rank}": 1, "w": "\n\x1b" + "a" * 500 + str(rank == 2) + "a" * 500})
    job.check(0, [1, 2, 1, 1])
    found = job.take()
    assert [(each.key, each.ranks) for each in found] == [("w", (2,)), ("w (check_same)", (1,))]
    assert "\x1b" not in found[0].text


def test_findings_stay_short_with_16384_ranks():
    job = Job(16_384)
    usual, odd = (ParamValues.of({("data", 0): value}) for value in "ab")
    for rank in range(job.size):
        job.rule.add(rank, odd if rank % 100 == 7 else usual, 0)
        job.rule.add(rank, Fingerprint("w", (0, 0, 0), str(rank)), 0)
    assert [len(each.ranks) for each in job.take()] == [164, 0]
