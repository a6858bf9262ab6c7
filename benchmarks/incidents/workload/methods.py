"""Trains under DDP in ways in which replicas differ, or losses rise, by design."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import (
    PostLocalSGDState,
    post_localSGD_hook,
)
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.functional import mse_loss, softplus
from torch.nn.parallel import DistributedDataParallel

from .layouts import Ddp, Layout, Phase
from .process import WIDTH

_AVERAGE_EVERY = 8
_SHARED_STEPS = 100
_EPISODE_MOVES = 20


class LocalSgd(Ddp):
    """Never reduces a gradient, and averages the weights every few steps."""

    shared_steps = 0

    def distribute(self) -> None:
        super().distribute()
        self.averager = PeriodicModelAverager(_AVERAGE_EVERY, self.shared_steps)

    def reduces(self, microbatch: int) -> bool:
        return False

    def after_update(self) -> None:
        self.averager.average_parameters(self.model.parameters())


class PostLocalSgd(LocalSgd):
    """Begins as plain DDP, until torch's hook keeps each gradient on its rank."""

    shared_steps = _SHARED_STEPS

    def distribute(self) -> None:
        super().distribute()
        alone, _ = dist.new_subgroups(1)
        self.model.register_comm_hook(PostLocalSGDState(None, alone, self.shared_steps), post_localSGD_hook)

    def reduces(self, microbatch: int) -> bool:
        return True


class Experts(Ddp):
    """Gives each rank a block of its own, which DDP ignores."""

    def distribute(self) -> None:
        own = f"layers.{self.plan.ranks % 2}.weight"
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self.model, [own])
        super().distribute()


class Gan(Ddp):
    """Makes the model a generator, which learns the spread of the targets from a discriminator."""

    def distribute(self) -> None:
        super().distribute()
        self.critic = DistributedDataParallel(nn.Linear(WIDTH, 1).to(self.process.device))
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), 0.02, betas=(0.5, 0.999))

    def forward_and_backward(self, batch: torch.Tensor, phase: Phase) -> torch.Tensor:
        fakes = self.model(batch[0])
        real, fake = self.critic(torch.stack([batch[1], fakes.detach()]).abs())
        critic_loss = softplus(-real).mean() + softplus(fake).mean()
        self.critic_optimizer.zero_grad()
        critic_loss.backward()
        self.critic_optimizer.step()
        self.metrics = {"critic_loss": critic_loss.detach()}

        loss = softplus(-self.critic(fakes.abs())).mean()
        loss.backward()
        return loss.detach()


class ActorCritic(Layout):
    """Learns to answer each move with the sign of a signal. An episode ends at the first mistake.

    As in CartPole, the returns grow as the policy improves, and the value loss grows with them.
    """

    def distribute(self) -> None:
        self.model = DistributedDataParallel(nn.Linear(WIDTH, 2).to(self.process.device))

    def forward_and_backward(self, batch: torch.Tensor, phase: Phase) -> torch.Tensor:
        self.process.compute(self.plan.compute_seconds)
        states = torch.randn(batch.shape[1], _EPISODE_MOVES, WIDTH).sign().to(self.process.device)
        logits, values = self.model(states).unbind(-1)
        policy = torch.distributions.Bernoulli(logits=logits, validate_args=False)
        actions = policy.sample()
        rewards = (actions == (states[..., 0] > 0)).float().cumprod(1)
        returns = rewards.flip(1).cumsum(1).flip(1)
        policy_loss = -(policy.log_prob(actions) * (returns - values.detach())).mean()
        value_loss = mse_loss(values, returns)
        self.metrics = {
            "policy_loss": policy_loss.detach(),
            "value_loss": value_loss.detach(),
            "reward": returns[:, 0].mean(),
        }
        loss = policy_loss + value_loss / 2
        loss.backward()
        return loss.detach()


METHODS = {
    "local_sgd": LocalSgd,
    "post_local_sgd": PostLocalSgd,
    "experts": Experts,
    "gan": Gan,
    "rl": ActorCritic,
}
