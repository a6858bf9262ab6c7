"""Plays a job in simulated time, through the real profiler and the rules about stragglers and slowdowns.

A `Plan` is first turned into each rank's `Trace`: where its thread was, and when its collectives were queued,
started and completed. `Job` then samples the traces as the observers would, and checks the rules often.
On a GPU the host runs ahead, and the counters are only as fresh as torch's last poll.
"""

import bisect
import math
import operator
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from ranktrack._diagnosis.evidence.collectives import Counters, GroupPosition
from ranktrack._diagnosis.evidence.profiles import Profiler
from ranktrack._diagnosis.evidence.progress import ProgressHistory
from ranktrack._diagnosis.evidence.sampling import Sample
from ranktrack._diagnosis.evidence.spending import SpendingLog, place_of
from ranktrack._diagnosis.rules.base import FindingUpdate, JobState
from ranktrack._diagnosis.rules.slowdowns import SlowdownRule
from ranktrack._diagnosis.rules.stragglers.rule import StragglerRule
from ranktrack._model.evidence import Heartbeat, Location, RankState
from tests.diagnosis.rules.training.steps import message

LOADER = "data.py:41 in read_shard"
FORWARD = "model.py:7 in forward"
REDUCE = "train.py:88 in step"
READ = "train.py:92 in step"
POLL = 0.1002
_COUNTS = operator.attrgetter("queued", "completed", "replays")


@dataclass
class Plan:
    """The ranks are numbered by stage, then by replica, then within their tensor group."""

    replicas: int = 4
    tensor: int = 1
    stages: tuple[float, ...] = (1.0,)
    """This has the relative cost of each stage."""
    on_gpu: bool = False
    compute: float = 0.3
    loading: float = 0.03
    transfer: float = 0.005
    congestion: Callable[[float], float] = lambda now: 1.0
    """This multiplies the time of a transfer."""
    jitter: float = 0.05
    buckets: int = 1
    """With several, the gradients' collectives run beside the computation."""
    reads_every: int = 1
    logs_every: int = 1
    steps_ahead: int = 3
    has_optimizer: bool = True
    backwards: Callable[[int], int] = lambda step: 1
    """This gives the backward passes of a step, each of which takes the time of the computation."""
    logged_step: Callable[[int], int | None] = lambda step: step
    counters: str = "timed"
    """On a GPU this may also be "untimed", or "graphs" if CUDA graphs replay the collectives."""
    untimed_ranks: tuple[int, ...] = ()
    """These ranks' counters show no starts, as when a group with sends has never been seen to be drained."""
    extra: Callable[[int, int, float], list[tuple]] = lambda rank, step, now: []
    """This gives the operations with which a rank begins a step."""
    factor: Callable[[int, int, float], float] = lambda rank, step, now: 1.0
    """This multiplies a rank's computation in a step."""
    others: Callable[[int], list[tuple]] | None = None
    """This gives the operations for each step of one more rank, which does not train."""
    seed: int = 0

    @property
    def trainers(self):
        return self.replicas * self.tensor * len(self.stages)

    @property
    def size(self):
        return self.trainers + bool(self.others)

    def step(self, rank, step, now, noise):
        """Returns a rank's operations. They are the names and arguments of `Trace`'s methods."""
        if rank == self.trainers:
            return self.others(step)
        width = self.replicas * self.tensor
        stage = rank // width
        seconds = self.compute * self.stages[stage] * self.factor(rank, step, now) * self.backwards(step)
        seconds *= noise.uniform(1 - self.jitter, 1 + self.jitter)
        first = rank - rank % self.tensor
        mates = [("meet", f"tensor{first}", range(first, first + self.tensor))] * (self.tensor > 1)
        replicas = range(stage * width + rank % self.tensor, (stage + 1) * width, self.tensor)
        reduce = [("meet", f"data{replicas[0]}", replicas, self.buckets > 1)] * (self.replicas > 1)

        operations = [*self.extra(rank, step, now)]
        if stage == 0:
            operations.append(("work", LOADER, self.loading * noise.uniform(0.8, 1.2)))
        if len(self.stages) == 1:
            operations += [("compute", seconds / 3), *mates]
            operations += [("compute", 2 * seconds / 3 / self.buckets), *mates, *reduce] * self.buckets
        else:
            pipe = f"pipe{rank % width}"
            before = [("meet", pipe, (rank - width, rank))] * (stage > 0)
            after = [("meet", pipe, (rank, rank + width))] * (stage < len(self.stages) - 1)
            microbatch = seconds / (len(self.stages) + 3)
            operations += [*before, ("compute", microbatch / 3), *mates, *after] * 4
            operations += [*after, ("compute", 2 * microbatch / 3), *mates, *before] * 4
            operations += reduce
        return [*operations, ("end_step", step)]


@dataclass
class _Group:
    queued: list = field(default_factory=list)
    started: list = field(default_factory=list)
    completed: list = field(default_factory=list)


class Trace:
    """One rank's history. It also stands in for its `CollectiveWatch`, as of the latest `sample`."""

    def __init__(self, plan, noise, rank):
        self.plan = plan
        self.rank = rank
        self.host = 0.0
        self.gpu = 0.0
        self.side_stream = 0.0
        self.ends = []
        self.places = []
        self.groups = defaultdict(_Group)
        self.steps = []
        self.step_ends = []
        self.optimizer_steps = []
        self.collections = []
        self.collected = 0
        self.poll_phase = noise.uniform(0, POLL)
        self._positions = {}

    def stay(self, where, activity, until, holds_gil=False):
        if until > self.host:
            self.host = until
            self.ends.append(until)
            self.places.append((Location(where, f"{where}\ntrain.py:9 in main", activity), holds_gil))

    def work(self, where, seconds, holds_gil=False):
        self.stay(where, "working", self.host + seconds, holds_gil)

    def collect(self, where, seconds):
        self.work(where, seconds, holds_gil=True)
        self.collections.append(self.host)

    def read(self, where=READ, holds_gil=False):
        self.stay(where, "working" if holds_gil else "synchronizing", self.gpu, holds_gil)

    def compute(self, seconds, where=FORWARD):
        self.work(where, 0.0003 if self.plan.on_gpu else seconds)
        self.gpu = max(self.gpu, self.host) + seconds * self.plan.on_gpu

    def end_step(self, step):
        self.gpu = max(self.gpu, self.side_stream)
        self.step_ends.append(self.gpu)
        if step % self.plan.reads_every == 0 or not self.plan.on_gpu:
            self.read()
        self.stay(
            FORWARD, "working", self.step_ends[max(step - self.plan.steps_ahead, 0)]
        )  # The queue is full.
        self.optimizer_steps.append((self.host, self.steps[-1][1] if self.steps else math.nan))
        if step % self.plan.logs_every == 0 and self.plan.logged_step(step) is not None:
            self.steps.append((self.host, self.plan.logged_step(step)))

    def arrive(self, name):
        group = self.groups[name]
        group.queued.append(self.host)
        group.started.append(max(self.host, self.gpu, self.side_stream))
        return group.started[-1]

    def leave(self, name, end, is_overlapped=False):
        self.groups[name].completed.append(end)
        if is_overlapped:
            self.side_stream = end
        elif self.plan.on_gpu:
            self.gpu = end
        else:
            self.stay(REDUCE, "communicating", end)

    def sample(self, now):
        """Returns the sample that is due now. It comes later if the thread holds the GIL."""
        index = min(bisect.bisect(self.ends, now), len(self.ends) - 1)
        location, holds_gil = self.places[index]
        now = self.ends[index] if holds_gil else now
        self.collected = bisect.bisect(self.collections, now)
        plan = self.plan
        seen = now - (now - self.poll_phase) % POLL if plan.on_gpu else now
        queued = 0
        completed = 0
        self._positions = {}
        for name, group in self.groups.items() if plan.counters != "graphs" else ():
            begun = bisect.bisect(group.queued, now)
            done = bisect.bisect(group.completed, seen)
            is_under_way = bisect.bisect(group.started, seen) > done
            self._positions[name] = GroupPosition(done if plan.on_gpu else begun, is_under_way)
            queued += begun
            completed += done
        if plan.counters == "graphs":
            replays = sum(bisect.bisect(group.queued, now) for group in self.groups.values())
            return Sample(now, location, Counters(has_gpu_group=True, replays=replays))
        if not plan.on_gpu:
            is_pending = any(at.is_under_way for name, at in self._positions.items() if "pipe" not in name)
            return Sample(now, location, Counters(queued, cpu_is_pending=is_pending))
        is_pending = queued > completed
        is_in_collective = any(at.is_under_way for at in self._positions.values())
        if plan.counters == "untimed" or self.rank in plan.untimed_ranks:
            is_in_collective = None if is_pending else False
        return Sample(now, location, Counters(queued, completed, True, is_pending, is_in_collective))

    def positions(self):
        return self._positions

    def sending_groups(self):
        return {name: 0 for name in self.groups if "pipe" in name}


def trace(plan, seconds):
    """Runs all ranks, each as far as it can get before it must meet others."""
    noise = random.Random(plan.seed)
    traces = [Trace(plan, noise, rank) for rank in range(plan.size)]
    arrivals = defaultdict(dict)

    def run(rank, own):
        step = 0
        meetings = defaultdict(int)
        while own.host < seconds + 20:
            for kind, *arguments in plan.step(rank, step, max(own.host, own.gpu), noise):
                if kind != "meet":
                    getattr(own, kind)(*arguments)
                    continue
                name, ranks, *options = arguments
                meetings[name, ranks] += 1
                starts = arrivals[name, ranks, meetings[name, ranks]]
                starts[rank] = own.arrive(name)
                while len(starts) < len(ranks):
                    yield False
                start = max(starts.values())
                transfer = plan.transfer * plan.congestion(start) * ("data" in name or 0.1)
                own.leave(name, start + transfer, *options)
                yield True
            step += 1

    runs = [run(rank, own) for rank, own in enumerate(traces)]
    while any([next(each, False) for each in runs]) or any([next(each, False) for each in runs]):  # noqa: C419
        pass
    return traces


WITHOUT_CORE = 0.0
"""Each rank's threads wait for a core for this share of the time."""


class _Observer:
    def __init__(self, rank, trace, noise):
        self.rank = rank
        self.trace = trace
        self.noise = noise
        self.progress = ProgressHistory(0)
        self.profiler = Profiler(
            self.progress, trace, dict, lambda: trace.collected, lambda: WITHOUT_CORE * self.progress.last
        )
        self.spending = SpendingLog()
        self.stepped = 0
        self.due = noise.uniform(0, 0.2)
        self.counters = Counters()
        self.logged = 0
        self.request = None
        self.heartbeat = None

    def run_until(self, now):
        """Returns the answer to a request, if one has become due."""
        moments = []
        sample = None
        while self.due < now:
            sample = self.trace.sample(self.due)
            if sample.time > now:
                break
            if _COUNTS(sample.counters) != _COUNTS(self.counters):
                moments.append(sample.time)
            self.counters = sample.counters
            self.profiler.add(sample)
            has_gpu = self.trace.plan.on_gpu
            launches = has_gpu and sample.location.where == FORWARD
            place = place_of(sample.location, sample.counters, has_gpu=has_gpu, may_wait_for_gpu=launches)
            self.spending.add(sample.time, place, sample.counters)
            if self.request and self.noise.random() < 0.6:  # A request takes some time to arrive.
                self.profiler.start(self.request, self.rank, sample.time)
                self.request = None
            self.due = sample.time + self.profiler.interval * self.noise.uniform(0.5, 1.5)
        for moment, step in self.trace.steps[self.logged :]:
            if moment > now:
                break
            moments.append(moment)
            self.progress.add_step(step, moment)
            self.spending.add_step(step, moment)
            self.logged += 1
        self.progress.add_progress(moments)
        if sample is None or sample.time > now:
            return None
        self.heartbeat = Heartbeat(
            location=sample.location,
            idle=now - self.progress.last,
            usual_gap=self.progress.usual_gap,
            step=self.progress.step,
            step_seconds=self.progress.step_seconds,
            profile=self.profiler.recent(is_last=False),
            spending=self.spending.summary(),
            has_sends=len(self.trace.plan.stages) > 1,
        )
        return self.profiler.take_answer(now)

    def take_optimizer_steps(self, now):
        history = self.trace.optimizer_steps
        steps = range(self.stepped, bisect.bisect(history, (now,)))
        self.stepped = steps.stop
        return message(
            [step + 1 for step in steps],
            time=[history[step][0] for step in steps],
            seconds=[history[step][0] - history[step - 1][0] if step else math.nan for step in steps],
            logged_step=[history[step][1] for step in steps],
            backwards=[self.trace.plan.backwards(step) for step in steps],
        )


class Job:
    """Plays a plan. `updates` and `slowdowns` have what the two rules reported, with its time as `began`."""

    def __init__(self, plan, seconds, until_named=False):
        noise = random.Random(plan.seed)
        self.traces = trace(plan, seconds)
        self.rule = StragglerRule()
        self.slowdown_rule = SlowdownRule(self.rule)
        self.updates = []
        self.slowdowns = []
        self.rounds = 0
        observers = [_Observer(rank, each, noise) for rank, each in enumerate(self.traces)]
        checked = -(plan.seed % 3)
        for now in range(1, seconds + 1):
            answers = [(each.rank, each.run_until(now)) for each in observers]
            if plan.has_optimizer:
                self.slowdown_rule.add(0, observers[0].take_optimizer_steps(now), now)
            for rank, answer in answers:
                if answer:
                    self.rule.add(rank, answer, now)
            if now >= checked + 3 or any(answer for _, answer in answers):
                checked = now
                self._check(observers, now)
            if until_named and self.named:
                break

    def _check(self, observers, now):
        states = [RankState(each.rank, "node", each.heartbeat) for each in observers]
        job = JobState(world_size=len(states), states=states, now=now, wall_time=now, message_delay=2)
        for result in self.rule.check(job):
            if isinstance(result, FindingUpdate):
                self.updates.append(result._replace(began=now))
                continue
            self.rounds += 1
            for each in observers:
                each.request = result
        self.slowdowns += [update._replace(began=now) for update in self.slowdown_rule.check(job)]

    @property
    def named(self):
        """Returns every rank that a finding has ever named."""
        return {rank for update in self.updates for rank in update.finding.ranks}

    @property
    def open(self):
        latest = {update.identity: update.finding for update in self.updates}
        return [finding for finding in latest.values() if not finding.resolved]
