"""The fault campaign: seeded two-rank jobs against a real MLflow server, each with one fault.

Two thirds of them make a tracker, under `mp.spawn`. The rest are `launched.py`, under torchrun and
`ranktrack run`.

python -m benchmarks.faults [--jobs 100] [--first-seed 0] [--parallel 1] [--launched]
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import math
import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from ranktrack import make_tracker, read_run
from tests.support.connections import reset_connections
from tests.support.isolation import isolate
from tests.support.jobs import ROOT, free_port, until
from tests.support.servers import MlflowServer, answers
from tests.support.threads import internal_threads, raise_in, warnings_in

STATUS_AFTER = {
    **{f"exception on rank {rank}": "failed" for rank in (0, 1)},
    **{f"{name} on rank {rank}": "killed" for name in ("SIGTERM", "SIGINT") for rank in (0, 1)},
    **{f"SIGKILL on rank {rank}": "failed" for rank in (0, 1)},
    "SIGKILL on every process": "failed",
    "killed uploader": "finished",
    "frozen server": "finished",
    "killed server": "finished",
    **{
        f"{name} on rank {rank}": "finished"
        for name in ("broken connection", "many broken connections", "failing thread")
        for rank in (0, 1)
    },
}
TRACKER = "tracker"
WANDB_WITH_STEP = "wandb.log with step"
WANDB_WITHOUT_STEP = "wandb.log without step"
WRITER = "SummaryWriter"
LAUNCHED = (WANDB_WITH_STEP, WANDB_WITHOUT_STEP, WRITER)
LATEST_FAULT = 6.0
LOSS_BOUND = 1.0
HANG = 120.0


def value(step: int, rank: int) -> float:
    """Exact in float32. Its whole part, and that of the ranks' mean, is the step."""
    return step + 0.125 + rank / 2


def style_of(seed: int) -> str:
    """Every fault comes to launched jobs, and in another style each time."""
    lap = seed // len(STATUS_AFTER)
    return LAUNCHED[(seed // 3 + lap // 3) % 3] if (seed + lap) % 3 == 2 else TRACKER


def inject_from_within(rank: int, port: int, chance: random.Random) -> None:
    """Cause the fault that a file named after it asks of this rank, if there is one."""
    if Path(f"exception on rank {rank}").exists():
        raise RuntimeError("injected")
    if (request := Path(f"broken connection on rank {rank}")).exists():
        request.unlink()
        assert reset_connections(port), "there was no connection to break"
    if Path(f"many broken connections on rank {rank}").exists() and chance.random() < 0.1:
        print(f"reset {reset_connections(port)} connections", flush=True)
    if (request := Path(f"failing thread on rank {rank}")).exists():
        request.unlink()
        thread = chance.choice(internal_threads())
        print(f"raising in {thread.name}", flush=True)
        raise_in(thread, "raised")


def run_steps(rank: int, port: int, first_step: int) -> Iterator[tuple[int, float]]:
    """Gives each step and the value to log for it, and keeps the rank's own record of what was logged."""
    chance = random.Random(Path.cwd().name)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    Path(f"pid{rank}").write_text(str(os.getpid()))
    with Path(f"logged{rank}").open("a", buffering=1) as witness:
        for step in range(first_step, 10**9):
            witness.write(f"{step} inf\n")  # the call may or may not get through
            yield step, value(step, rank)
            witness.write(f"{step} {time.time()}\n")
            inject_from_within(rank, port, chance)
            stop = torch.tensor(float(Path("stop").exists()))
            dist.all_reduce(stop)
            if stop:
                break
            time.sleep(0.01)


def train(rank: int, folder: Path, port: int, first_step: int, environ: dict[str, str]) -> None:
    os.chdir(folder)
    os.environ.update(environ)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    with make_tracker("mlflow", project=folder.name, run_id=folder.name) as tracker:
        for step, loss in run_steps(rank, port, first_step):
            tracker.log_metrics({"loss": loss}, step)
    dist.destroy_process_group()


class Job:
    def __init__(self, seed: int, root: Path, server: MlflowServer) -> None:
        self.random = random.Random(seed)
        self.fault = list(STATUS_AFTER)[seed % len(STATUS_AFTER)]
        self.style = style_of(seed)
        self.folder, self.server = root / f"job{seed}", server
        self.run_dir = self.folder / "runs" / self.folder.name
        self.oldest_loss = 0.0
        self.points = 0
        self.folder.mkdir()

    def run(self) -> None:
        ranks = self._launch(0, finish_timeout=4 if self.fault == "killed server" else 60)
        until(lambda: self._logged(0) and self._logged(1), HANG)
        time.sleep(self.random.uniform(0, LATEST_FAULT))
        self._inject([int((self.folder / f"pid{rank}").read_text()) for rank in (0, 1)])
        self._join(ranks)
        status, first = STATUS_AFTER[self.fault], {rank: self._logged(rank) for rank in (0, 1)}
        assert read_run(self.run_dir).status == status, f"status {read_run(self.run_dir).status}"
        if self.fault.startswith("failing thread"):
            self._check_warning()
        if self.fault == "killed server":
            self.server.start()
        elif self.fault != "SIGKILL on every process":
            assert self._stored()[0] == status, f"status on the server {self._stored()[0]}"
        if self.style == TRACKER and self.random.random() < 0.5:
            command = [sys.executable, "-m", "ranktrack", "sync", str(self.run_dir)]
            subprocess.run(command, check=True, capture_output=True, cwd=self.folder, timeout=HANG)
            until(lambda: not self._processes(), HANG)
        else:
            (self.folder / self.fault).unlink(missing_ok=True)
            (self.folder / "stop").touch()
            self._join(self._launch(max(*first[0], *first[1]) + 1, finish_timeout=60))
            status = "finished"
        self._check(status, first)

    def _launch(self, first_step: int, finish_timeout: float) -> Any:
        environ = {"RANKTRACK_FINISH_TIMEOUT": str(finish_timeout)}
        if self.style == TRACKER:
            arguments = self.folder, free_port(), first_step, environ
            return mp.start_processes(train, arguments, nprocs=2, join=False, start_method="forkserver")
        name = self.folder.name
        environ |= {"RANKTRACK_BACKEND": "mlflow", "RANKTRACK_PROJECT": name, "PYTHONPATH": str(ROOT)}
        command = [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"),
            *("--master-addr", "127.0.0.1", "--master-port", str(free_port())),
            *("-m", "ranktrack", "run", "--run-id", name),
            *(str(Path(__file__).with_name("launched.py")), self.style, str(first_step)),
        ]
        with (self.folder / "output").open("a") as output:
            return subprocess.Popen(
                command, cwd=self.folder, env=os.environ | environ, stdout=output, stderr=output
            )

    def _join(self, ranks: Any) -> None:
        """When one rank fails, both launchers terminate the other, and kill it if that is not enough."""
        if self.style == TRACKER:
            with contextlib.suppress(mp.ProcessRaisedException, mp.ProcessExitedException):
                until(lambda: ranks.join(0.1), HANG)
            was_killed = any(process.exitcode == -signal.SIGKILL for process in ranks.processes)
            assert not was_killed or "SIGKILL" in self.fault, "hang"
        else:
            ranks.wait(HANG)
            assert "forcefully exiting" not in (self.folder / "output").read_text(), "hang"
        until(lambda: not self._processes(), HANG)

    def _inject(self, pids: list[int]) -> None:
        if self.fault.startswith("SIG") and "on rank" in self.fault:
            os.kill(pids[int(self.fault[-1])], signal.Signals[self.fault.split()[0]])
        elif "on rank" in self.fault:
            (self.folder / self.fault).touch()
        elif self.fault == "SIGKILL on every process":
            _send(self._processes(), signal.SIGKILL)
        elif self.fault == "killed uploader":
            _send(until(lambda: _uploaders(pids[0])), signal.SIGKILL)
        elif self.fault == "killed server":
            self.server.stop()
        else:
            with _frozen(self.server):
                time.sleep(self.random.uniform(1, 5))
        self.faulted = time.time()
        if STATUS_AFTER[self.fault] == "finished":
            # After a fault within a rank, often go on beyond LOSS_BOUND, so that later values are checked.
            shortest = 1 if self.fault.startswith("many") else 0
            time.sleep(self.random.uniform(shortest, 3 if "on rank" in self.fault else 1))
            (self.folder / "stop").touch()

    def _check_warning(self) -> None:
        """A thread raises only when it next runs, so that is the moment of the fault, if it comes at all."""
        raised, said = self.folder / "raised", warnings_in((self.folder / "output").read_text())
        assert len(said) == raised.exists(), f"the warnings are {said}"
        self.faulted = float(raised.read_text()) if raised.exists() else 0.0

    def _check(self, status: str, first: dict[int, dict[int, float]]) -> None:
        stored_status, points = self._stored()
        run, stored = read_run(self.run_dir), dict(points)
        assert (stored_status, run.status) == (status, status), f"final status {stored_status}, {run.status}"
        assert len(stored) == len(points), "a point was delivered twice"
        assert stored == dict(run.metrics.get("loss", ())), "the server and the journal differ"
        if self.style == WANDB_WITHOUT_STEP:  # its steps go on from the last one that was stored
            values = [stored[step] for step in sorted(stored)]
            stored = {int(each): each for each in values}
            assert values == sorted(stored.values()), "iterations are out of order, or stored twice"
        logged = {rank: self._logged(rank) for rank in (0, 1)}
        for step in logged[0].keys() | logged[1].keys() | stored.keys():
            readings = {None: (), value(step, 0): (0,), value(step, 1): (1,)}
            readings[statistics.mean([value(step, 0), value(step, 1)])] = (0, 1)
            assert stored.get(step) in readings, f"a wrong value at step {step}"
            for rank in (0, 1):
                if rank in readings[stored.get(step)]:
                    assert step in logged[rank], f"a value that was never logged at step {step}"
                elif logged[rank].get(step, float("inf")) < float("inf"):
                    age = self.faulted - logged[rank][step]
                    assert step in first[rank] and self._may_lose(age), (
                        f"rank {rank}'s value at step {step}, {age:.2f} s before the fault, is lost"
                    )
                    self.oldest_loss = max(self.oldest_loss, age if "SIGKILL" in self.fault else 0)
        self.points = len(points)

    def _may_lose(self, age: float) -> bool:
        if self.fault.startswith("failing thread"):
            return abs(age) <= LOSS_BOUND
        return "SIGKILL" in self.fault and age <= LOSS_BOUND

    def _stored(self) -> tuple[str, list[tuple[int, float]]]:
        from mlflow import MlflowClient

        client = MlflowClient(self.server.url)
        experiment = client.get_experiment_by_name(self.folder.name)
        assert experiment, "no run on the server"
        (run,) = client.search_runs([experiment.experiment_id])
        history = client.get_metric_history(run.info.run_id, "loss")
        return run.info.status.lower(), [(point.step, point.value) for point in history]

    def _logged(self, rank: int) -> dict[int, float]:
        path = self.folder / f"logged{rank}"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return {int(step): float(moment) for step, moment in map(str.split, lines)}

    def _processes(self) -> list[psutil.Process]:
        return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(self.folder)]

    def clean_up(self) -> None:
        _send(self._processes(), signal.SIGKILL)


def _uploaders(pid: int) -> list[psutil.Process]:
    return [child for child in psutil.Process(pid).children() if "-c" in child.cmdline()]


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def _frozen(server: MlflowServer) -> Iterator[None]:
    mine = psutil.Process().children(recursive=True)
    processes = [p for p in mine if p.status() != psutil.STATUS_ZOMBIE and p.cwd() == str(server.folder)]
    _send(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        _send(processes, signal.SIGCONT)


class Pass(NamedTuple):
    fault: str
    style: str
    points: int
    oldest_loss: float


def run_jobs(root: Path, seeds: list[int]) -> list[Pass]:
    """One job after another. They get a server of their own, since some faults freeze or kill it."""
    passes = []
    with MlflowServer(root / f"server{seeds[0]}") as server:
        os.environ["MLFLOW_TRACKING_URI"] = server.url
        for seed in seeds:
            if not answers(server.url):  # a job that failed may have left it killed
                server.stop()
                server.start()
            job = Job(seed, root, server)
            try:
                job.run()
            except (AssertionError, subprocess.SubprocessError) as error:
                print(f"seed {seed}, {job.style}, {job.fault}: FAILED: {error}; see {job.folder}", flush=True)
            else:
                passes.append(Pass(job.fault, job.style, job.points, job.oldest_loss))
                print(f"seed {seed}, {job.style}, {job.fault}: {job.points} points", flush=True)
            finally:
                job.clean_up()
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--launched", action="store_true", help="of those jobs, run only the launched ones")
    parser.add_argument("--parallel", type=int, default=1, help="how many jobs run at a time")
    arguments = parser.parse_args()
    if min(arguments.jobs, arguments.parallel) < 1:
        parser.error("--jobs and --parallel must be at least 1")
    isolate(os.environ)
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    multiprocessing.set_forkserver_preload(["torch", "ranktrack", "pytest", "psutil"])
    root = Path(tempfile.mkdtemp(prefix="ranktrack-faults-"))
    seeds = list(range(arguments.first_seed, arguments.first_seed + arguments.jobs))
    if arguments.launched:
        seeds = [seed for seed in seeds if style_of(seed) != TRACKER]
        if not seeds:
            parser.error("none of these jobs is a launched one: raise --jobs")
    size = math.ceil(len(seeds) / arguments.parallel)
    shares = [seeds[start : start + size] for start in range(0, len(seeds), size)]
    with ProcessPoolExecutor(len(shares), multiprocessing.get_context("fork")) as pool:
        passes = [each for share in pool.map(partial(run_jobs, root), shares) for each in share]
    passed, failed = Counter(each.fault for each in passes), len(seeds) - len(passes)
    points = sum(each.points for each in passes)
    oldest_loss = max((each.oldest_loss for each in passes), default=0.0)
    print(*(f"{count:4} {fault}" for fault, count in passed.items()), sep="\n")
    print(
        *(f"{count:4} {style}" for style, count in Counter(each.style for each in passes).items()), sep="\n"
    )
    print(f"{passed.total()} passed, {failed} failed; {points} points checked")
    print(f"The oldest value lost to a SIGKILL was logged {oldest_loss:.2f} s before it.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
