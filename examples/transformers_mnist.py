"""torchrun --nproc-per-node 2 examples/transformers_mnist.py"""

import argparse

import torch
from torch.utils.data import StackDataset
from transformers import (
    EvalPrediction,
    ResNetConfig,
    ResNetForImageClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)

from ranktrack import make_tracker
from ranktrack_integrations.mnist import load_data
from ranktrack_integrations.transformers import RanktrackCallback


def accuracy(result: EvalPrediction) -> dict[str, float]:
    return {"accuracy": float((result.predictions.argmax(1) == result.label_ids).mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--data", choices=["sample", "mnist", "fashion"], default="sample")
    parser.add_argument("--data-dir", default="data")
    args = parser.parse_args()
    train_data, val_data = (
        StackDataset(pixel_values=part.tensors[0], labels=part.tensors[1])
        for part in load_data(args.data, args.data_dir)
    )

    set_seed(0)
    config = ResNetConfig(
        num_channels=1,
        embedding_size=16,
        hidden_sizes=[16, 32],
        depths=[1, 1],
        layer_type="basic",
        num_labels=10,
    )
    training = TrainingArguments(
        output_dir="checkpoints/transformers",
        use_cpu=not torch.cuda.is_available(),
        num_train_epochs=args.epochs,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=100,
        learning_rate=0.01,
        logging_steps=10,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        ddp_find_unused_parameters=False,
        report_to="none",
    )
    with make_tracker(project="mnist", params=args) as tracker:
        trainer = Trainer(
            ResNetForImageClassification(config),
            training,
            train_dataset=train_data,
            eval_dataset=val_data,
            compute_metrics=accuracy,
            callbacks=[RanktrackCallback(tracker)],
        )
        trainer.train()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
