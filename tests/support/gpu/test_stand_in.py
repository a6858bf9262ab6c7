"""The stand-in does what the tests that run on it take for granted."""

import copy
import datetime
import json
import signal
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support import gpu
from tests.support.jobs import torchrun, until

pytestmark = pytest.mark.slow


def on_gpu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).pin_memory().to("cuda", non_blocking=True)


def status():
    dump = torch._C._distributed_c10d._dump_nccl_trace_json(includeCollectives=False)
    (group,) = json.loads(dump)["pg_status"].values()
    return {name: int(number) for name, number in group.items()}


def test_operators_compute_in_the_order_of_their_stream_while_the_host_runs_ahead(gpus, ranks):
    def work(rank):
        values = torch.arange(6.0, device="cuda")
        gpu.hang()
        first = torch.cuda.Event(enable_timing=True)
        first.record()
        gpu.work(0.05)
        total = (values.view(2, 3) @ values.view(3, 2)).sum()
        values.zero_()
        last = torch.cuda.Event(enable_timing=True)
        last.record()
        assert not first.query()
        gpu.resume()
        assert total.item() == 91
        assert first.elapsed_time(last) >= 50
        assert (values + on_gpu([0, 1, 0, 0, 2, 0])).nonzero().tolist() == [[1], [4]]

        def draw():
            return nn.functional.dropout(torch.randn(30, device="cuda")).tolist()

        torch.cuda.manual_seed(1)
        drawn = [draw(), draw()]
        torch.cuda.manual_seed(1)
        assert draw() == drawn[0] != drawn[1]

        values[on_gpu([6], torch.int64)]
        with pytest.raises(RuntimeError, match="device-side assert"):
            torch.cuda.synchronize()

    ranks(work, size=1, backend=None)


def test_common_layers_train_as_on_the_cpu(gpus, ranks):
    def train(model, device):
        optimizer = torch.optim.AdamW(model.parameters())
        tokens = torch.arange(12, device=device).view(3, 4)
        for _ in range(2):
            loss = nn.functional.cross_entropy(model(tokens), tokens[:, 0])
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        return loss.item()

    def work(rank):
        model = nn.Sequential(
            nn.Embedding(12, 8),
            nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True),
            nn.Conv1d(4, 4, 3),
            nn.BatchNorm1d(4),
            nn.Flatten(),
            nn.Linear(24, 12),
        )
        assert train(copy.deepcopy(model).cuda(), "cuda") == pytest.approx(train(model, "cpu"), rel=1e-3)

    ranks(work, size=1, backend=None)


def test_collectives_move_data(ranks, tmp_path):
    def work(rank):
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8):
            for name, wanted in {"SUM": 9, "PRODUCT": 24, "MIN": 2, "MAX": 4, "AVG": 3}.items():
                value = on_gpu([rank + 2], dtype)
                dist.all_reduce(value, getattr(dist.ReduceOp, name))
                assert value.item() == wanted

        large = torch.arange(600_000.0, device="cuda")  # It takes several pieces.
        part = torch.empty(200_000, device="cuda")
        dist.reduce_scatter_tensor(part, large)
        whole = torch.empty_like(large)
        dist.all_gather_into_tensor(whole, part)
        assert torch.equal(whole, large * 3)
        sent = dist.P2POp(dist.isend, large + rank, (rank + 1) % 3)
        for request in dist.batch_isend_irecv([sent, dist.P2POp(dist.irecv, whole, (rank - 1) % 3)]):
            request.wait()
        assert torch.equal(whole, large + (rank - 1) % 3)

        value = on_gpu([rank + 1])
        dist.reduce(value, 1)
        dist.broadcast(value, 1)
        assert value.item() == 6
        exchanged = torch.empty(3, device="cuda")
        dist.all_to_all_single(exchanged, on_gpu([10 * rank + peer for peer in range(3)]))
        assert exchanged.tolist() == [rank, 10 + rank, 20 + rank]
        names = [None] * 3
        dist.all_gather_object(names, "x" * rank)
        assert names == ["", "x", "xx"]
        dist.gather_object(-rank, names if rank == 0 else None)
        assert rank or names == [0, -1, -2]
        if rank == 0:
            dist.send(on_gpu([7]), 2)
        if rank == 2:
            dist.recv(value, 0)
            assert value.item() == 7

        value.fill_(1)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(value, async_op=True).wait()
            value += 1
        graph.replay()
        graph.replay()
        assert value.item() == 13
        dist.barrier()

    ranks(work, size=3, backend="nccl")
    assert not list((tmp_path / ".gpus").iterdir())


def test_sixteen_ranks_meet_in_groups_that_cross(ranks):
    def work(rank):
        rows = [list(range(start, start + 4)) for start in range(0, 16, 4)]
        columns = [list(range(start, 16, 4)) for start in range(4)]
        value = on_gpu([rank])
        for axis in (rows, columns):
            group, _ = dist.new_subgroups_by_enumeration(axis)
            dist.all_reduce(value, group=group)
        dist.all_reduce(value)
        return value.item()

    assert ranks(work, size=16, backend="nccl") == [16 * sum(range(16))] * 16


def test_data_tensor_and_pipeline_parallelism_give_the_gradients_of_one_process(gpus, ranks):
    def work(rank):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        from torch.distributed.tensor import parallel

        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
        dist.init_process_group(
            "nccl", f"file://{Path.cwd()}/store", rank=rank, world_size=2, device_id=device
        )
        mesh = init_device_mesh("cuda", (2,))
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        batch = torch.randn(4, 4)
        reference = copy.deepcopy(model)
        reference(batch).square().mean().backward()
        model.cuda()
        batch = batch.cuda()

        def check(layer, index=0):
            gradient = layer.weight.grad
            whole = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient
            torch.testing.assert_close(whole.cpu(), reference[index].weight.grad)

        replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(model), process_group=dist.new_group())
        replicated(batch.chunk(2)[rank]).square().mean().backward()
        check(replicated.module[0])

        sharded = fully_shard(copy.deepcopy(model), mesh=mesh)
        sharded(batch.chunk(2)[rank]).square().mean().backward()
        check(sharded[0])

        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        split = parallel.parallelize_module(copy.deepcopy(model), mesh, plan)
        split(batch).square().mean().backward()
        check(split[0])

        schedule = ScheduleGPipe(PipelineStage(model[rank], rank, 2, device), 2, nn.functional.mse_loss)
        if rank == 0:
            schedule.step(batch)
        else:
            schedule.step(target=torch.zeros_like(batch))
        check(model[rank], rank)

    ranks(work, backend=None)


def test_a_hung_gpu_has_queued_the_collective_that_its_peer_has_started(ranks):
    def work(rank):
        value = on_gpu([1])
        dist.all_reduce(value)
        dist.group.WORLD._enable_collectives_timing()
        if rank == 1:
            gpu.hang()
        dist.all_reduce(value)
        store = dist.distributed_c10d._get_default_store()
        if rank == 0:
            until(lambda: status()["last_started_collective"] == 2)
            store.set("seen", "")
        else:
            store.wait(["seen"])
            assert status()["last_started_collective"] < status()["last_enqueued_collective"] == 2
            gpu.resume()
        assert value.item() == 4

    ranks(work, backend="nccl")


def test_collectives_that_differ_hang_until_the_watchdog_aborts(ranks, monkeypatch):
    def work(rank):
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
        value = on_gpu([1] * (rank + 1))
        dist.all_reduce(value)
        value.tolist()
        threading.Event().wait()  # Aborting the communicator frees this thread before the process ends.

    monkeypatch.setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "1")
    assert ranks.start(work, backend="nccl").exit_codes() == [-signal.SIGABRT] * 2
    assert "Watchdog caught collective operation timeout" in ranks.output()


def test_a_query_from_another_thread_is_recorded_and_breaks_a_capture(gpus, ranks):
    def work(rank):
        value = torch.zeros(1, device="cuda")
        event = torch.cuda.current_stream().record_event()

        def query():
            with pytest.raises(RuntimeError, match="not permitted"):
                event.query()

        thread = threading.Thread(target=query)
        assert gpu.background_calls() == {}
        with pytest.raises(RuntimeError, match="during capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            value += 1
            thread.start()
            thread.join()
        assert "cudaEventQuery" in gpu.background_calls()[str(thread.native_id)]

    ranks(work, size=1, backend=None)


def test_nvml_reports_the_state_that_was_set(gpus, ranks):
    def work(rank):
        import pynvml

        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(1).uuid}")
        assert pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM) == 600
        assert pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle) == 0x40
        events = pynvml.nvmlEventSetCreate()
        pynvml.nvmlDeviceRegisterEvents(handle, pynvml.nvmlEventTypeXidCriticalError, events)
        gpu.report_xid(0, 13)
        gpu.report_xid(1, 79)
        assert pynvml.nvmlEventSetWait(events, 0).eventData == 79
        gpu.set_state(1, lost=True)
        with pytest.raises(pynvml.NVMLError_GpuIsLost):
            pynvml.nvmlDeviceGetMemoryInfo(handle)

    gpu.set_state(1, clock=600, reasons=0x40)
    ranks(work, size=1, backend=None)


@pytest.mark.preloaded("torch")
def test_a_script_has_gpus_under_torchrun(gpus, jobs):
    script = jobs.script("""
        import os, torch, torch.distributed as dist
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        value = torch.ones(1, device="cuda")
        dist.all_reduce(value)
        assert value.item() == 2
        dist.destroy_process_group()
    """)
    jobs.run(*torchrun(2), script)


def test_ranks_have_no_gpus_unless_they_ask(ranks):
    assert ranks(lambda rank: torch.cuda.is_available(), size=1, backend=None) == [False]
