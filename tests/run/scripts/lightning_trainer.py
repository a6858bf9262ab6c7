"""Lightning starts two ranks by the strategy in the first argument, and logs with its `WandbLogger`."""

import sys

import lightning
import torch
from lightning.pytorch.loggers import WandbLogger


class Model(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def on_train_end(self):
        self.logger.log_image("sample", [torch.full((3, 4, 4), 255, dtype=torch.uint8)], caption=["white"])
        self.logger.log_table("words", ["word", "count"], [["one", 1], ["two", 2]])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


if __name__ == "__main__":
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=sys.argv[1],
        max_epochs=2,
        log_every_n_steps=1,
        logger=WandbLogger(project="lit"),
    )
    trainer.fit(Model(0.1), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4))
