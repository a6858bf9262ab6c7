"""torchrun --nproc-per-node 2 examples/dmlcloud_mnist.py"""

import argparse

import dmlcloud as dml
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

from ranktrack import make_tracker
from ranktrack_integrations.dmlcloud import RanktrackCallback
from ranktrack_integrations.mnist import load_data, make_model


class MnistStage(dml.Stage):
    def pre_stage(self) -> None:
        train_data, val_data = load_data(self.config.data, self.config.data_dir)
        self.sampler: DistributedSampler[torch.Tensor] = DistributedSampler(train_data)
        self.train_loader = DataLoader(train_data, 32, sampler=self.sampler)
        self.val_loader = DataLoader(val_data, 100, sampler=DistributedSampler(val_data, shuffle=False))
        self.model = dml.wrap_ddp(make_model(), self.device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.003)
        self.add_column("Loss", "train/loss")
        self.add_column("Accuracy", "val/accuracy")

    def run_epoch(self) -> None:
        self.sampler.set_epoch(self.current_epoch)
        self.model.train()
        for x, y in self.train_loader:
            loss = cross_entropy(self.model(x.to(self.device)), y.to(self.device))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.log("train/loss", loss.detach())
            self.log("train/samples", len(y), reduction="sum")
            self.finish_step()

        self.model.eval()
        with torch.no_grad():
            for x, y in self.val_loader:
                right = self.model(x.to(self.device)).argmax(1) == y.to(self.device)
                self.log("val/accuracy", right.float().mean(), log_step=False)

    def post_epoch(self) -> None:
        if dml.is_root():
            torch.save(self.model.module.state_dict(), self.run_dir / "model.pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--data", choices=["sample", "mnist", "fashion"], default="sample")
    parser.add_argument("--data-dir", default="data")
    args = parser.parse_args()

    pipe = dml.Pipeline(vars(args), name="mnist")
    dml.seed(0)
    pipe.append(MnistStage(epochs=args.epochs))
    pipe.enable_checkpointing("checkpoints")
    with make_tracker(project="mnist") as tracker:
        pipe.add_callback(RanktrackCallback(tracker))
        pipe.run()


if __name__ == "__main__":
    main()
