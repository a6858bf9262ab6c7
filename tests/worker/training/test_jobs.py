"""What real ranks see inside their training loops."""

import copy
import os
import signal
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ranktrack import list_runs, make_tracker
from ranktrack._model.training import (
    BACKWARDS,
    GRADIENT,
    HAS_GRADIENT,
    HAS_LOSS,
    INCOMING,
    IS_STAGE,
    LOGGED_STEP,
    LOSS,
    OUTPUT,
    STEP,
)
from ranktrack._worker.training import hooks
from tests.support.gpu.either import busy_gpu, run_on_gpus
from tests.support.jobs import until
from tests.worker.training.common import (
    assert_values,
    batch,
    loss_of,
    own_values,
    receiving,
    sgd,
    small_model,
    train,
    watching,
)

pytestmark = pytest.mark.slow


def with_ddp(model):
    return DistributedDataParallel(model), sgd(model)


def with_zero(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return DistributedDataParallel(model), ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.SGD, lr=0.1
    )


def with_fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh), sgd(model)


def test_each_rank_reports_its_own_loss_and_gradient_before_they_are_reduced(ranks):
    def work(rank):
        results = []
        for parallelize in (with_ddp, with_zero, with_fsdp2):
            model, optimizer = parallelize(small_model())
            with watching() as received:
                for step in range(4):
                    optimizer.zero_grad()
                    loss_of(model, batch(step, rank)).backward()
                    optimizer.step()
                    if rank == 0:
                        received.tracker.log_metrics({"x": 1}, 10 * step)
            results.append(rank == 0 and [received.rows(0), received.rows(1)])
        return results

    model = small_model()
    optimizer = sgd(model)
    expected = []
    for step in range(4):
        expected.append([own_values(model, batch(step, rank)) for rank in range(2)])
        optimizer.zero_grad()
        loss_of(model, torch.cat([batch(step, 0), batch(step, 1)])).backward()
        optimizer.step()

    for of_ranks in ranks(work)[0]:
        for rank, rows in enumerate(of_ranks):
            assert_values(rows, np.array(expected)[:, rank])
        np.testing.assert_equal([rows[LOGGED_STEP] for rows in of_ranks], [[np.nan, 0, 10, 20], [np.nan] * 4])
    assert "ranktrack" not in ranks.output()


def test_only_a_pipelines_last_stage_has_a_loss_and_a_dtensor_gives_no_gradient(ranks):
    def pipeline(rank):
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        part = small_model()[2:] if rank else small_model()[:2]
        stage = PipelineStage(part, rank, 2, torch.device("cpu"))
        schedule = Schedule1F1B(stage, 2, loss_fn=lambda output, _: output.square().mean())
        optimizer = torch.optim.SGD(part.parameters(), lr=0)
        with watching() as received:
            for _ in range(2):
                schedule.step(target=torch.zeros(6)) if rank else schedule.step(batch(0))
                optimizer.step()
        return rank == 0 and [received.rows(0), received.rows(1)]

    def distributed_tensors(rank):
        from torch.distributed.tensor import DTensor, Shard, distribute_module

        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        model = distribute_module(small_model(), mesh)
        with watching() as received:
            model(DTensor.from_local(batch(0, rank), mesh, [Shard(0)])).square().sum().backward()
            sgd(model).step()
        return rank == 0 and received.rows(1)

    (first, last), of_dtensors = ranks(lambda rank: (pipeline(rank), distributed_tensors(rank)))[0]
    model = small_model()
    loss, gradient = np.sum([own_values(model, half) for half in batch(0).chunk(2)], axis=0)
    assert first[[BACKWARDS, HAS_LOSS, HAS_GRADIENT]].T.tolist() == [[2, 0, 1]] * 2
    assert last[[BACKWARDS, HAS_LOSS, HAS_GRADIENT]].T.tolist() == [[2, 1, 1]] * 2
    np.testing.assert_allclose([last[LOSS], first[GRADIENT]], [[loss] * 2, [gradient] * 2], rtol=1e-5)
    output = sum(model[:2](half).norm().item() for half in batch(0).chunk(2))
    assert (first[IS_STAGE].tolist(), last[IS_STAGE].tolist()) == ([1, 1], [0, 0])
    np.testing.assert_allclose(first[OUTPUT], [output] * 2, rtol=1e-5)
    assert (first[INCOMING] > 0).all()
    own_loss = model(batch(0, 1)).square().sum().item()
    assert of_dtensors[[HAS_LOSS, LOSS, HAS_GRADIENT], 0].tolist() == pytest.approx([1, own_loss, 0])
    assert "ranktrack" not in ranks.output()


@pytest.mark.parametrize("calls_start_run", [True, False])
def test_each_trial_has_all_ranks_steps_and_none_of_the_trial_before(ranks, calls_start_run):
    def work(rank):
        with make_tracker(defer=True, console="off") as tracker:
            for trial in range(3):
                if rank == 0 or calls_start_run:
                    tracker.start_run(name=f"trial{trial}")
                model = DistributedDataParallel(small_model())
                optimizer = sgd(model)
                for step in range(6):
                    optimizer.zero_grad()
                    factor = float("nan") if (trial, step, rank) == (2, 0, 1) else 1
                    (factor * model(batch(step, rank)).mean()).backward()
                    optimizer.step()

    ranks(work)
    found = {run.name: [(each.kind, each.ranks) for each in run.findings] for run in list_runs("runs")}
    assert found == {"trial0": [], "trial1": [], "trial2": [("nonfinite", (1,))]}


def test_the_last_rows_arrive_when_a_signal_ends_a_rank(ranks):
    def work(rank):
        model = small_model()
        with receiving() as received, make_tracker() as tracker:
            tracker.all_reduce()
            train(model, sgd(model), 3)
            if rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
                signal.pause()
            until(lambda: received.runs and received.rows(1)[STEP].tolist() == [1, 2, 3])

    assert ranks.start(work).exit_codes() == [0, -signal.SIGTERM]


def test_nothing_is_hooked_without_diagnosis_and_nothing_is_active_in_a_child_or_at_the_end(ranks):
    def work(rank):
        def patched():
            steps = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
            return [torch.autograd._engine_run_backward, torch.amp.GradScaler.step, *steps.values()]

        def is_active():
            train(model, sgd(model), 1)
            return bool(hooks._watches or model[0].weight._backward_hooks)

        model = small_model()
        before = patched()
        for settings in ({"diagnose": False}, {"mode": "disabled"}):
            with make_tracker(rank=0, **settings):
                assert patched() == before and not is_active()
        with make_tracker(rank=0):
            assert patched() != before and is_active()
            child = os.fork()
            if not child:
                os._exit(bool(hooks._watches or model[0].weight._backward_hooks))
            assert os.waitpid(child, 0)[1] == 0
        assert not is_active()

    ranks(work, size=1, backend=None)


def test_torch_may_be_imported_after_the_tracker_is_made(jobs):
    jobs.python("""
    import sys, ranktrack
    tracker = ranktrack.make_tracker(rank=0)
    assert "torch" not in sys.modules
    import torch
    weight = torch.nn.Parameter(torch.ones(1))
    weight.sum().backward()
    assert weight._backward_hooks and hasattr(torch.amp.GradScaler.step, "__wrapped__")
    assert sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
    """)


def test_a_module_that_another_thread_is_importing_is_hooked_once_it_is_whole(ranks):
    def work(rank):
        module = sys.modules["torch.amp.grad_scaler"]
        scaler_class = vars(module).pop("GradScaler")
        module.__spec__._initializing = True
        with make_tracker(rank=0):
            module.GradScaler = scaler_class
            module.__spec__._initializing = False
            until(lambda: hasattr(scaler_class.scale, "__wrapped__"))

    ranks(work, size=1, backend=None)
    assert "ranktrack" not in ranks.output()


def test_compiled_steps_are_seen_with_no_further_graph_break_or_compilation(ranks):
    def compile_and_train(kind):
        torch._dynamo.reset()
        counters = torch._dynamo.utils.counters
        counters.clear()
        model = small_model()
        optimizer = sgd(model)
        scaler = torch.amp.GradScaler("cpu")

        def whole(inputs):
            loss_of(model, inputs).backward()
            optimizer.step()

        def scaled(inputs):
            scaler.scale(loss_of(model, inputs)).backward()
            scaler.step(optimizer)

        step = torch.compile({"whole": whole, "scaled": scaled}[kind], backend="eager")
        expected = []
        for index in range(3):
            with torch.compiler.set_stance("fail_on_recompile" if index == 2 else "default"):
                expected.append(own_values(model, batch(index)))
                optimizer.zero_grad()
                step(batch(index))
                if kind == "scaled":
                    scaler.update()
        breaks = sum(counters["graph_break"].values())
        return expected, [counters["frames"]["total"], counters["stats"]["unique_graphs"], breaks]

    def work(rank):
        unwatched = {kind: compile_and_train(kind) for kind in ("whole", "scaled")}
        for kind, (expected, counts) in unwatched.items():
            with watching(rank=0) as received:
                found, watched_counts = compile_and_train(kind)
            assert found == expected
            assert np.less_equal(watched_counts, counts).all(), (kind, watched_counts, counts)
            assert_values(received.rows(), expected)

    ranks(work, size=1, backend=None)
    assert "ranktrack" not in ranks.output() and "Dynamo" not in ranks.output()


def gpu_values_need_no_wait(rank):
    reference = small_model()
    model = copy.deepcopy(reference).cuda()
    inputs = [batch(step).cuda() for step in range(3)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(init_scale=4.0)

    def step(index):
        optimizer.zero_grad()
        (scaler.scale(loss_of(model, inputs[index])) / 4).backward()
        optimizer.step()

    with watching(rank=0) as received:
        step(0)
        with busy_gpu():
            step(1)
            received.tracker.flush()
        step(2)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            step(0)
        torch.cuda.synchronize()
    assert_values(received.rows(), np.array(train(reference, sgd(reference), 3)) / 4, rtol=1e-3)


def test_gpu_values_need_no_wait_and_a_capture_is_left_alone(tmp_path):
    run_on_gpus(gpu_values_need_no_wait, tmp_path)
