"""Which run a process belongs to, against a plain model: each trial of each job has one run of its own."""

import itertools
import random
from collections import defaultdict
from dataclasses import dataclass

import pytest

from ranktrack._coordinator.runs.choice import StoredRun, choose_run, marks_of, needs_stored_runs
from ranktrack._model.run_config import RunConfig


class Folder:
    """The runs, and which trials have written into each."""

    def __init__(self):
        self.runs = {}
        self.trials_in = defaultdict(set)
        self.runs_of = defaultdict(list)
        self._numbers = itertools.count()

    def open(
        self, config, environ=(), command=("train.py",), start=None, trial=None, finished=False, **marks
    ):
        start = start or f"start {next(self._numbers)}"
        marks = marks_of(dict(environ), command, config, start=start, **marks)
        choice = choose_run(config.run_id, marks, list(self.runs.values()))
        if not needs_stored_runs(config.run_id, marks):
            assert choice == choose_run(config.run_id, marks, [])
        run_id = choice.run_id or f"new {next(self._numbers)}"
        self.runs[run_id] = StoredRun(run_id, marks, finished)
        self.trials_in[run_id].add(trial)
        self.runs_of[trial].append(run_id)
        self.passed_over = choice.passed_over
        return run_id


@dataclass
class Job:
    number: int
    launcher: str
    labels: str
    ids: str
    trials: int
    skips_done: bool
    has_process_for_each: bool
    rank: int
    attempt: int = 0
    done: int = 0

    def environ(self):
        return {
            "by hand": {},
            "torchrun": {
                "TORCHELASTIC_ERROR_FILE": f"/tmp/{self.number}/attempt_{self.attempt}/0/error.json"
            },
            "slurm": {"SLURM_JOB_ID": str(self.number), "SLURM_RESTART_COUNT": str(self.attempt)},
        }[self.launcher]

    def config(self, trial, rng):
        clock = rng.choice(
            [f"2026-12-{10 + self.attempt}_10-{self.attempt:02}-00", str(1_790_000_000 + self.attempt)]
        )
        labels = {
            "name": {"name": f"seed-{trial}-{clock}"},
            "params": {"params": {"seed": trial, "out": f"out/{clock}", "resume": bool(self.attempt)}},
            "none": {},
        }[self.labels]
        ids = {
            "own": {"run_id": f"{self.number}/{trial}"},
            "outer": {"outer_id": f"{self.number}"},
            "none": {},
        }
        return RunConfig(**labels, **ids[self.ids])

    def run_attempt(self, folder, rng):
        """It is killed inside a trial, or, if its trials can be told apart, between two."""
        first = self.done if self.skips_done else 0
        killed_in = rng.randrange(first, self.trials + 1)
        is_between = self.labels != "none" and rng.random() < 0.3
        command = ["train.py", *(["--resume", f"ckpt-{self.attempt}.pt"] if self.attempt else [])]
        for trial in range(first, min(killed_in + (not is_between), self.trials)):
            start = f"{self.number} {self.attempt} {trial if self.has_process_for_each else ''}"
            name = self.number, trial
            finished = trial < killed_in
            folder.open(
                self.config(trial, rng), self.environ(), command, start, name, finished, rank=self.rank
            )
        self.done = killed_in
        self.attempt += 1


def random_job(number, rng):
    launcher = rng.choice(["by hand", "torchrun", "slurm"])
    ids = rng.choice(["own", "outer", "none"])
    has_process_for_each = launcher != "torchrun" and ids != "outer" and rng.random() < 0.4
    # By hand, an id from outside continues its run whatever the trial, so such a job skips none.
    skips_done = rng.random() < 0.6 and not (launcher == "by hand" and ids == "outer")
    labels = rng.choice(["name", "params", "none"])
    trials = rng.choice([1, 1, 2, 4])
    return Job(number, launcher, labels, ids, trials, skips_done, has_process_for_each, rng.choice([0, 0, 1]))


@pytest.mark.parametrize("seed", range(4))
def test_random_histories_give_each_trial_a_run_of_its_own(seed):
    rng = random.Random(seed)
    for _ in range(150):
        folder = Folder()
        jobs = [random_job(number, rng) for number in range(4)]
        for job in rng.choices(jobs, k=14):
            if job.done < job.trials:
                job.run_attempt(folder, rng)

        assert [trials for trials in folder.trials_in.values() if len(trials) > 1] == [], jobs
        for (number, _), run_ids in folder.runs_of.items():
            job = jobs[number]
            if job.launcher == "by hand" and job.ids == "none":
                assert len(set(run_ids)) == len(run_ids), job
            elif job.ids == "own" or job.labels != "none" or job.trials == 1:
                assert len(set(run_ids)) == 1, job


def requeued(count):
    return {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(count)}


@pytest.mark.parametrize(
    ("before", "after", "is_continued"),
    [
        ({"name": "run1790000000.25"}, {"name": "run1790000042.5"}, True),
        ({"name": "20261231-101500-resnet"}, {"name": "20270101-000102-resnet"}, True),
        ({"params": {"dir": "runs/Dec31_10-15-00_n"}}, {"params": {"dir": "runs/Jan01_00-01-02_n"}}, True),
        ({"params": {"init_from": "scratch"}}, {"params": {"init_from": "resume"}}, True),
        ({"params": {"lr": 1}}, {"params": {"lr": 1, "trainer.resume_from_checkpoint": "a"}}, True),
        ({"tags": ["a"], "notes": "a"}, {"tags": ["b"], "notes": "b"}, True),
        ({"name": "seed-100000"}, {"name": "seed-200000"}, False),
        ({"params": {"seed": 1790000000}}, {"params": {"seed": 1790000001}}, False),
        ({"params": {"model": "a"}}, {"params": {"model": "b"}}, False),
        ({"project": "a"}, {"project": "b"}, False),
        ({"group": "a"}, {"group": "b"}, False),
    ],
)
def test_a_trial_is_its_labels_and_params_apart_from_clocks_and_where_it_resumes(before, after, is_continued):
    folder = Folder()
    first = folder.open(RunConfig(**before), requeued(0))
    assert (folder.open(RunConfig(**after), requeued(1)) == first) == is_continued
    assert list(folder.passed_over) == ([] if is_continued else [first])


@pytest.mark.parametrize(
    ("added", "is_continued"),
    [("--resume", True), ("--auto-resume last.pt", True), ("ckpt_path=a", True), ("--seed 1", False)],
)
def test_a_requeued_command_may_only_say_where_to_resume(added, is_continued):
    folder = Folder()
    first = folder.open(RunConfig(), requeued(0), ["train.py", "--lr", "1"])
    second = folder.open(RunConfig(), requeued(1), ["train.py", *added.split(), "--lr", "1"])
    assert (second == first) == is_continued


def test_an_id_from_outside_continues_its_run_whatever_the_params():
    folder = Folder()
    configs = [RunConfig(outer_id="a", params={"seed": seed}) for seed in range(3)]
    assert [folder.open(config, requeued(count)) for count, config in enumerate(configs)] == ["a"] * 3


def test_an_id_from_outside_names_a_jobs_first_run_alone():
    folder = Folder()
    config = RunConfig(outer_id="a")
    for start in ("first", "again"):
        assert [folder.open(config, start=start, finished=True) for _ in range(3)] == ["a", "a-2", "a-3"]
    assert folder.open(config, rank=1) == "a-rank1"


def test_equal_trackers_that_are_open_together_each_continue_their_run():
    folder = Folder()
    first, again = (
        [folder.open(RunConfig(), requeued(count), start=str(count), beside=n) for n in range(2)]
        for count in range(2)
    )
    assert first == again and len(set(first)) == 2


def test_a_task_without_a_group_leaves_another_tasks_run_alone():
    folder = Folder()
    ids = [folder.open(RunConfig(run_id="a"), rank=rank) for rank in (0, 1, 1, 0)]
    assert ids == ["a", "a-rank1", "a-rank1", "a"]


@pytest.mark.parametrize(("has_group", "ids"), [(True, ["a", "a", "a-2"]), (False, ["a", "a-2", "a-3"])])
def test_groups_that_a_program_spawns_in_turn_hand_a_trial_on_and_a_pools_workers_do_not(has_group, ids):
    folder = Folder()
    configs = [RunConfig(outer_id="a", name=name) for name in ("x", "x", "y")]
    found = [
        folder.open(config, start="one", finished=True, process_id=process_id, has_group=has_group)
        for process_id, config in enumerate(configs)
    ]
    assert found == ids


def test_an_attempt_that_died_while_pending_does_not_split_the_run():
    folder = Folder()
    environ = {"SLURM_JOB_ID": "7"}
    first = folder.open(RunConfig(), environ)
    stub = marks_of(environ | {"SLURM_RESTART_COUNT": "1"}, ("train.py",), RunConfig(), start="died")
    folder.runs["stub"] = StoredRun("stub", stub, is_finished=False, is_pending=True)
    assert folder.open(RunConfig(), environ | {"SLURM_RESTART_COUNT": "2"}) == first
