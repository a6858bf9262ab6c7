"""`WatchModel`, held against the bare model in one process."""

import pytest
import torch
from torch import nn

from ranktrack import TrackerError, make_tracker, read_run
from ranktrack_integrations import WatchModel, fit
from tests.integrations.common import EXAMPLES, assert_healthy, assert_loss_falls, only_run, values
from tests.support.jobs import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("torch")]

SCRIPT = """
import pytest, torch, torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from ranktrack import make_tracker
from ranktrack_integrations import WatchModel, process_group

def network():
    "Its shards are uneven, and some are empty."
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)).double()

def sharded(mesh):
    model = network()
    model[0] = checkpoint_wrapper(model[0])
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)

def watch(name, model, inputs, **how):
    model(inputs).square().mean().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        WatchModel(tracker, 5, prefix=f"{name}/", **how).log(model, 10)
    calls = {event.name for event in profile.events()}
    assert not [call for call in calls if "c10d" in call or "gloo" in call], calls

with process_group(), make_tracker() as tracker:
    everything = torch.randn(8, 3, generator=torch.Generator().manual_seed(1)).double()
    mine = everything[tracker.rank :: 4]
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    watch("ddp", nn.parallel.DistributedDataParallel(network()), mine)
    watch("fsdp", sharded(line), mine)
    watch("hsdp", sharded(grid), mine)
    plan = {"2": ColwiseParallel(), "4": RowwiseParallel()}
    watch("tp", parallelize_module(network(), line, plan), everything)
    watch(f"stage{tracker.rank // 2}", network(), everything, group=grid.get_group("b"))
    for named in (False, True):
        old = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=named)
        with pytest.warns(UserWarning, match="FSDP1"):
            WatchModel(tracker, prefix="old/").log(old, 0)
    if tracker.is_writer:
        model = network()
        model(everything).square().mean().backward()
        tensors = {f"weights/{name}": p.detach() for name, p in model.named_parameters()}
        torch.save(tensors | {f"gradients/{name}": p.grad for name, p in model.named_parameters()}, "bare.pt")
"""


def test_replicas_and_shards_give_the_bare_models_numbers_with_no_collective(jobs):
    jobs.run(*torchrun(4), jobs.script(SCRIPT))
    run = only_run()
    bare = torch.load("bare.pt")
    layouts = "ddp", "fsdp", "hsdp", "tp", "stage0", "stage1"
    assert run.histograms.keys() == {f"{layout}/{name}" for layout in layouts for name in bare}
    assert len(run.metrics) == len(run.histograms)
    for key, ((step, histogram),) in run.histograms.items():
        layout, _, name = key.partition("/")
        tensor = bare[name]
        assert (step, histogram.count) == (10, tensor.numel()), key
        wanted = [tensor.min().item(), tensor.max().item(), tensor.sum().item()]
        assert [histogram.min, histogram.max, histogram.sum] == pytest.approx(wanted, rel=1e-9), key
        assert histogram.quantile(0.5) == pytest.approx(tensor.median().item(), rel=0.01), key
        is_sharded = "sdp" in layout or (layout == "tp" and ("/2." in name or "/4.weight" in name))
        suffix, power = ("squared_norm", 2) if is_sharded else ("norm", 1)
        assert run.metrics[f"{key}/{suffix}"] == [
            (10, pytest.approx(tensor.norm().item() ** power, rel=1e-9))
        ]
    assert_healthy(run)


def test_as_a_hook_it_logs_what_is_trained_at_every_nth_step():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].requires_grad_(False)
    data = torch.utils.data.TensorDataset(torch.ones(7, 2), torch.zeros(7, dtype=torch.int64))
    with make_tracker() as tracker:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        fit(model, optimizer, data, data, epochs=2, batch_size=1, hooks=[WatchModel(tracker, 7)])
    run = only_run()
    keys = {f"{kind}/1.{name}" for kind in ("weights", "gradients") for name in ("weight", "bias")}
    assert {key: [step for step, _ in found] for key, found in run.histograms.items()} == {
        key: [7, 14] for key in keys
    }
    assert values(run, "gradients/1.bias/norm")[-1] == pytest.approx(model[1].bias.grad.norm().item())


def test_half_precision_does_not_overflow_and_what_cannot_be_logged_is_explained():
    model = nn.ModuleDict({"module": nn.Embedding(300, 300, sparse=True), "lazy": nn.LazyLinear(1)}).half()
    nn.init.constant_(model["module"].weight, 1000)
    model["module"](torch.tensor([1])).sum().backward()
    with make_tracker() as tracker:
        with pytest.warns(UserWarning, match="gradients that are sparse"):
            WatchModel(tracker).log(model, 0)
        with pytest.raises(TrackerError, match="the model and the step"):
            WatchModel(tracker).log(1, model)
        for every in (0, model):
            with pytest.raises(ValueError, match="number of steps"):
                WatchModel(tracker, every)
    assert read_run(tracker.run_dir).metrics == {"weights/module.weight/norm": [(0, 300_000)]}


def test_the_language_model_logs_completions_from_all_ranks(jobs):
    jobs.run(*torchrun(2), EXAMPLES / "completions.py", "--steps", 100)
    run = only_run()
    assert_loss_falls(run, "train/loss")
    rows = run.tables["completions"]
    assert [(row["step"], row["rank"]) for row in rows[::8]] == [
        (s, r) for s in range(20, 101, 20) for r in (0, 1)
    ]
    assert [row["prompt"] for row in rows[:8]] != [row["prompt"] for row in rows[8:16]]
    for row in rows:
        assert (
            row["reward"]
            == sum(a == b for a, b in zip(row["prompt"][3::-1], row["completion"], strict=True)) / 4
        )
    assert values(run, "reward")[-1] == pytest.approx(sum(row["reward"] for row in rows[-16:]) / 16)
    assert run.histograms["weights/transformer.wte.weight"][0][1].count == 9 * 32
