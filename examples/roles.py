"""A trainer, two rollout processes and an evaluator of the best checkpoint, all in one run.

torchrun --nproc-per-node 2 examples/roles.py train &
python examples/roles.py rollout &
python examples/roles.py rollout &
wait; python examples/roles.py eval; ranktrack show bandit

The trainer teaches a policy to pull the best of four arms. The others may be on any host that sees ./runs.
"""

import argparse
import contextlib
import time

import torch
import torch.distributed as dist

from ranktrack import TrackerError, make_tracker, read_run
from ranktrack_integrations import process_group

RUN = "bandit"
PAYOFFS = torch.tensor([0.1, 0.9, 0.3, 0.5])


def play(policy: torch.Tensor, pulls: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the arms that the policy has pulled, and their rewards."""
    arms = torch.multinomial(policy.softmax(0), pulls, replacement=True)
    return arms, torch.bernoulli(PAYOFFS[arms])


def train() -> None:
    with process_group() as device, make_tracker(project="roles", run_id=RUN) as tracker:
        torch.manual_seed(tracker.rank)
        policy = torch.zeros(len(PAYOFFS))
        best = 0.0
        for step in range(1, 31):
            arms, rewards = play(policy, 64)
            gradient = torch.zeros_like(policy).index_add(0, arms, rewards - rewards.mean())
            gradient = gradient.to(device)
            dist.all_reduce(gradient)
            policy += gradient.cpu() / 64
            tracker.log_metrics({"train/reward": rewards.mean()}, step)
            if step % 10 == 0:
                reward = tracker.all_reduce()["train/reward"]
                if tracker.is_writer:
                    torch.save(policy, "policy.pt")
                    tracker.log_artifact("policy.pt", step=step, aliases=["best"] if reward > best else [])
                best = max(best, reward)


def wait_for_policy() -> None:
    while True:
        with contextlib.suppress(TrackerError):  # The trainer has not begun, or has saved nothing yet.
            read_run(f"runs/{RUN}").artifact("policy.pt")
            return
        time.sleep(0.5)


def roll_out() -> None:
    torch.seed()
    wait_for_policy()
    with make_tracker(attach=RUN, role="rollout") as tracker:  # Both processes add to one series.
        for _ in range(5):
            _, rewards = play(torch.load(tracker.use_artifact(RUN, "policy.pt")), 100)
            tracker.log_metrics({"rollout/reward": rewards.mean()})


def evaluate() -> None:
    with make_tracker(attach=RUN, role="eval") as tracker:
        _, rewards = play(torch.load(tracker.use_artifact(RUN, "policy.pt", "best")), 1000)
        tracker.log_metrics({"eval/reward": rewards.mean()})


if __name__ == "__main__":
    roles = {"train": train, "rollout": roll_out, "eval": evaluate}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=roles)
    roles[parser.parse_args().role]()
