"""A tiny language model learns to reverse words, and every rank logs its own completions, with no gather.

torchrun --nproc-per-node 2 examples/completions.py
"""

import argparse

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

from ranktrack import make_tracker
from ranktrack_integrations import WatchModel, process_group

LETTERS = "abcdefgh="
LENGTH = 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()


def examples(count: int, device: torch.device) -> torch.Tensor:
    """Such as "abcd=dcba", with a token for each letter."""
    words = torch.randint(len(LETTERS) - 1, (count, LENGTH))
    return torch.cat([words, torch.full((count, 1), LETTERS.index("=")), words.flip(1)], 1).to(device)


def texts(tokens: torch.Tensor) -> list[str]:
    return ["".join(LETTERS[token] for token in row) for row in tokens.tolist()]


with process_group() as device, make_tracker(project="reverse", params=args) as tracker:
    torch.manual_seed(tracker.rank)  # Each rank has its own data. DDP gives all of them rank 0's weights.
    config = GPT2Config(
        vocab_size=len(LETTERS), n_embd=32, n_layer=1, n_head=4, bos_token_id=None, eos_token_id=None
    )
    model = GPT2LMHeadModel(config).to(device)
    model.loss_type = "ForCausalLM"
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    watch = WatchModel(tracker, every=100)
    tracker.define_metric("reward", best="max")

    for step in range(1, args.steps + 1):
        batch = examples(32, device)
        loss = parallel.train()(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        tracker.log_metrics({"train/loss": loss}, step)
        watch.log(model, step)

        if step % 20 == 0:
            prompts, answers = examples(8, device).split([LENGTH + 1, LENGTH], 1)
            completions = model.eval().generate(prompts, max_new_tokens=LENGTH)[:, -LENGTH:]
            rewards = (completions == answers).float().mean(1)
            rows = {"prompt": texts(prompts), "completion": texts(completions), "reward": rewards}
            tracker.log_table("completions", rows, step)
            tracker.log_histogram("rewards", rewards, step)
            tracker.log_metrics({"reward": rewards.mean()}, step)
