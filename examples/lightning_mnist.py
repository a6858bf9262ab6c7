"""python examples/lightning_mnist.py --devices 2"""

import argparse

import lightning as L
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from ranktrack_integrations.lightning import RanktrackLogger
from ranktrack_integrations.mnist import load_data, make_model


class Classifier(L.LightningModule):
    def __init__(self, lr: float = 0.003) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = make_model()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        x, y = batch
        loss = cross_entropy(self.model(x), y)
        self.log("train/loss", loss)  # The logger averages over the ranks, without sync_dist.
        return loss

    def test_step(self, batch: list[torch.Tensor]) -> None:
        x, y = batch
        self.log("test/accuracy", (self.model(x).argmax(1) == y).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.hparams["lr"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--data", choices=["sample", "mnist", "fashion"], default="sample")
    parser.add_argument("--data-dir", default="data")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--strategy", default="auto", help="such as ddp or ddp_spawn")
    args = parser.parse_args()
    train_data, test_data = load_data(args.data, args.data_dir)

    L.seed_everything(0)
    model = Classifier()
    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.device_count() >= args.devices else "cpu",
        devices=args.devices,
        strategy=args.strategy,
        max_epochs=args.epochs,
        log_every_n_steps=1,
        default_root_dir="checkpoints",
        logger=RanktrackLogger(project="mnist", params=args),
    )
    trainer.fit(model, DataLoader(train_data, 32, shuffle=True))
    trainer.test(model, DataLoader(test_data, 100))


if __name__ == "__main__":
    main()
