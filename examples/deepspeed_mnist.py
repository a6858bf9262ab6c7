"""torchrun --nproc-per-node 2 examples/deepspeed_mnist.py

With GPUs, also: deepspeed examples/deepspeed_mnist.py
"""

import argparse

import deepspeed
import torch
from torch.nn.functional import cross_entropy

from ranktrack import make_tracker
from ranktrack_integrations.deepspeed import track
from ranktrack_integrations.mnist import load_data, make_model

CONFIG = {
    "train_micro_batch_size_per_gpu": 16,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "Adam", "params": {"lr": 0.003, "torch_adam": True}},
    "zero_optimization": {"stage": 1},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--data", choices=["sample", "mnist", "fashion"], default="sample")
    parser.add_argument("--data-dir", default="data")
    parser.add_argument("--local_rank", type=int, help="passed by the deepspeed launcher")
    args = parser.parse_args()
    train_data, _ = load_data(args.data, args.data_dir)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # On a CPU, this saves compiling it.

    torch.manual_seed(0)
    model = make_model()
    engine, _, loader, _ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), training_data=train_data, config=CONFIG
    )
    with make_tracker(project="mnist", params=args) as tracker:
        track(engine, tracker)
        for epoch in range(1, args.epochs + 1):
            loader.data_sampler.set_epoch(epoch)
            for x, y in loader:
                engine.backward(cross_entropy(engine(x.to(engine.device)), y.to(engine.device)))
                engine.step()
            engine.save_checkpoint("checkpoints")
            scores = tracker.all_reduce()
            if tracker.is_writer:
                print(f"epoch {epoch}: loss {scores['Train/Samples/train_loss']:.4f}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
