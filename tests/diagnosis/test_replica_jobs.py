"""Real DDP modules on real ranks, whose fingerprints are played to the rule."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ranktrack import make_tracker, read_run
from ranktrack._diagnosis.rules.base import JobState
from ranktrack._diagnosis.rules.consistency import ConsistencyRule
from ranktrack._model import messages
from ranktrack._model.evidence import Fingerprint
from ranktrack._worker.consistency import ConsistencyReporter
from ranktrack._worker.training.replicas import ReplicaWatch
from tests.support.gpu.either import busy_gpu, run_on_gpus
from tests.support.jobs import until

pytestmark = pytest.mark.slow


class Trial:
    """One rank's part in a small training, with a watch of its own."""

    def __init__(self, prepare=None, dtype=torch.float32, **options):
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.sent = []
        self.steps = 0
        reporter = ConsistencyReporter(self, pytest.fail)
        reporter.attach(lambda later: self.sent.extend(later()))
        self.watch = ReplicaWatch(reporter, pytest.fail)
        self.finish = reporter.after_training
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)).to(dtype)
        if prepare:
            prepare(self.layers)
        self.model = DistributedDataParallel(self.layers, **options)
        self.optimizer = torch.optim.SGD(self.layers.parameters(), 0.05)

    def train(self, steps, *, bypasses_ddp=False):
        model = self.layers if bypasses_ddp else self.model
        for _ in range(steps):
            self.optimizer.zero_grad()
            model(torch.rand(4, 8, dtype=self.layers[0].bias.dtype)).square().mean().backward()
            self.optimizer.step()
            self.steps += 1
            self.watch.after_step(self.optimizer, 0, self.steps)
        return self

    def drift(self, rank):
        """Changes one weight of one rank."""
        if self.rank == rank:
            self.layers[1].bias.data += 0.1
        return self


def findings(sent_by_rank):
    rule = ConsistencyRule()
    for rank, sent in enumerate(sent_by_rank):
        for message in messages.decode_messages(messages.encode(sent)):
            rule.add(rank, message, 0)
    return rule.check(JobState(world_size=len(sent_by_rank), is_final=True))


@pytest.mark.parametrize("had_nan", [False, True])
def test_replicas_that_are_equal_again_are_repaired_unless_that_is_by_a_nan(had_nan):
    rule = ConsistencyRule()
    for step, digests in enumerate(["aaa", "bbb", "ccx", "ddd"], 1):
        for rank, digest in enumerate(digests):
            parts = digest.encode() * 2
            rule.add(rank, Fingerprint("k", (0, step, 0), "", parts, parts, replicas=3), 0)
    (found,) = rule.check(JobState(world_size=3, had_nonfinite_loss=had_nan))
    assert (found.ranks, found.resolved) == ((2,), not had_nan)


def play(ranks, size, scenarios):
    """Returns each scenario's findings, and the steps at which rank 0 took fingerprints."""

    def work(rank):
        torch.manual_seed(rank)
        sent = {}
        for name, trial in scenarios(rank):
            trial.finish()
            sent[name] = trial.sent
        return sent

    results = ranks(work, size)
    found = {name: findings([result[name] for result in results]) for name in results[0]}
    return found, {name: [each.call_id[1] for each in sent] for name, sent in results[0].items()}


def test_the_replica_that_drifts_is_named_within_its_own_group(ranks):
    def scenarios(rank):
        yield "all", Trial().train(5).drift(1).train(3)
        yield "from the start", Trial().drift(2).train(3)
        yield "bfloat16", Trial(dtype=torch.bfloat16).train(5).drift(3).train(3)
        group, _ = dist.new_subgroups_by_enumeration([[0, 2, 3], [1]])
        yield "three", Trial(process_group=group).train(5).drift(2).train(3)
        group, _ = dist.new_subgroups(2)
        yield "pairs", Trial(process_group=group).train(8)
        yield "tie", Trial(process_group=group).train(5).drift(2).train(3)

        yield "never synced", Trial().train(2, bypasses_ddp=True)
        trial = Trial()
        trial.optimizer.param_groups[0]["lr"] = 0
        trial.train(4).optimizer.param_groups[0]["lr"] = 0.1 * rank
        yield "own rates", trial.train(4)

        yield "at the end", Trial().train(5).drift(1).train(1)
        trial = Trial().train(5).drift(2).train(1)
        del trial.model
        yield "freed before the end", trial

        trial = Trial().train(5).drift(1).train(3)
        for parameter in trial.layers.parameters():
            dist.broadcast(parameter.data, 0)
        yield "mended", trial.train(8)

        references = [weakref.ref(each) for each in (trial.model, trial.optimizer, trial.layers[1].bias)]
        del trial.model, trial.optimizer, trial.layers, parameter
        gc.collect()
        assert not any(reference() is not None for reference in references)

    found, _ = play(ranks, 4, scenarios)
    assert {name: [(each.ranks, each.resolved) for each in its] for name, its in found.items()} == {
        "all": [((1,), False)],
        "from the start": [((2,), False)],
        "bfloat16": [((3,), False)],
        "three": [((2,), False)],
        "pairs": [],
        "tie": [((), False)],
        "never synced": [((), False)],
        "own rates": [((), False)],
        "at the end": [((1,), False)],
        "freed before the end": [((2,), False)],
        "mended": [((1,), True)],
    }
    headline, _, parameter, _ = found["all"][0].text.splitlines()
    assert headline == "DDP's replica differs on rank 1, by a change between optimizer steps 4 and 8"
    assert "the first parameter that differs is 1.bias (1 of 4 do)" in parameter
    assert "model.module(x)" in found["never synced"][0].text
    assert "between optimizer steps 4 and 6" in found["at the end"][0].text


def test_replicas_that_differ_by_design_are_no_finding(ranks):
    def scenarios(rank):
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
        from torch.distributed.algorithms.model_averaging import averagers
        from torch.distributed.optim import ZeroRedundancyOptimizer

        yield "healthy", Trial().train(130)

        trial = Trial().train(4)
        with trial.model.no_sync():
            trial.train(2)
        yield "no_sync", trial.train(2)

        trial = Trial()
        group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2]])
        state = post_localSGD_hook.PostLocalSGDState(None, group, start_localSGD_iter=4)
        trial.model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
        yield "post_localSGD", trial.train(8)

        trial = Trial().train(4)
        with trial.model.join():
            trial.train(1 if rank == 1 else 3)
        yield "join", trial.train(4)

        def ignore(layers):
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
                layers, ["1.weight", "1.bias"]
            )

        yield "ignored", Trial(ignore).train(8)
        trial = Trial()
        trial.layers[1].bias.data += rank
        yield "from the start", trial.train(8)

        trial = Trial()
        trial.layers[1].bias.data += rank
        trial.optimizer.param_groups[0]["lr"] = 0
        trial.train(4).optimizer.param_groups[0]["lr"] = 0.1
        yield "from the start, with a warm-up", trial.train(4)

        trial = Trial()
        best = {name: each.clone() for name, each in trial.layers.state_dict().items()}
        trial.train(6)
        if rank == 1:
            trial.layers.load_state_dict(best)
        yield "best checkpoint", trial
        yield "rank 0 writes unseen after the training", Trial().train(6).drift(0)

        trial = Trial()
        trial.optimizer = ZeroRedundancyOptimizer(trial.layers.parameters(), torch.optim.SGD, lr=0.1)
        yield "zero", trial.train(8)

        trial = Trial()
        trial.model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        yield "fp16", trial.train(8)

        trial = Trial()
        trial.model.register_comm_hook(power.PowerSGDState(None, start_powerSGD_iter=2), power.powerSGD_hook)
        yield "powerSGD", trial.train(8)

        _averager = averagers.PeriodicModelAverager(8)
        yield "averager", Trial().train(4, bypasses_ddp=True)

    found, steps = play(ranks, 3, scenarios)
    assert not any(found.values()), found
    assert steps["healthy"] == [1, 2, 4, 8, 16, 32, 64, 128, 130]
    for still_watched in ("ignored", "zero", "fp16", "powerSGD"):
        assert steps[still_watched] == [1, 2, 4, 8]


def test_a_tracker_that_finishes_compares_the_replicas_once_more(ranks):
    def work(rank):
        with make_tracker(run_id="a"):
            trial = Trial().train(5).drift(1).train(1)
        return trial.steps

    assert ranks(work, 3) == [6] * 3
    [finding] = [each for each in read_run("runs/a").findings if each.kind == "mismatch"]
    assert finding.ranks == (1,) and "between optimizer steps 4 and 6" in finding.text


def a_fingerprint_waits_for_no_gpu(rank):
    reports = []
    reporter = ConsistencyReporter(SimpleNamespace(rank=0, world_size=2), pytest.fail)
    reporter.attach(reports.append)
    on_host = {"weight": torch.randn(300, 20).T, "bias": torch.randn(7).bfloat16()}
    on_gpu = {name: tensor.cuda() for name, tensor in on_host.items()}
    blank = Fingerprint("w", (0, 1, 0), "")
    reporter.add_replica(blank, on_host)
    reporter.add_replica(blank, on_gpu)  # Loading a kernel may wait for the GPU.
    until(reports[1])
    with busy_gpu():
        reporter.add_replica(blank, on_gpu)
        assert reports[2]() is None
    assert until(reports[2])[0].digest == reports[0]()[0].digest


def test_a_fingerprint_waits_for_no_gpu(tmp_path):
    run_on_gpus(a_fingerprint_waits_for_no_gpu, tmp_path)
