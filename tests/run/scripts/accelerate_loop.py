"""A loop with log_with="wandb"."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

set_seed(0)
accelerator = Accelerator(cpu=True, log_with="wandb")
accelerator.init_trackers("accelerated", config={"lr": 0.1})
model = torch.nn.Linear(4, 1)
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(torch.randn(64, 4), 4)
)
for step, batch in enumerate(loader):
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    accelerator.log({"loss": accelerator.reduce(loss.detach(), "mean").item()}, step=step)
accelerator.log({"final": loss.item()})
accelerator.end_training()
