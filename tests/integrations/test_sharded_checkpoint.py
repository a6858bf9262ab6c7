"""A checkpoint that the ranks save in shards is stored so that it can be loaded."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.support.jobs import torchrun
from tests.support.runs import the_run

SCRIPT = """
import lightning as L, torch, torch.distributed.checkpoint as dcp
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from ranktrack_integrations.lightning import RanktrackLogger

class Sharded(DDPStrategy):
    '''Saves as FSDPStrategy does, which needs a GPU.'''

    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        mine = torch.tensor([10.0 * checkpoint["epoch"] + self.global_rank])
        weight = DTensor.from_local(mine, init_device_mesh("cpu", (2,)), [Shard(0)])
        dcp.save({"weight": weight}, checkpoint_id=filepath)

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

trainer = L.Trainer(accelerator="cpu", devices=2, strategy=Sharded(), max_epochs=2, logger=RanktrackLogger())
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 1)))
"""


@pytest.mark.slow
@pytest.mark.preloaded("torch")
def test_a_checkpoint_that_both_ranks_wrote_can_be_loaded_from_the_run(jobs):
    jobs.run(*torchrun(), jobs.script(SCRIPT))
    folder = the_run().artifacts["last.ckpt"]
    assert sorted(file.name for file in folder.iterdir()) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    dcp_to_torch_save(folder, "whole.pt")
    assert torch.load("whole.pt")["weight"].tolist() == [10, 11]
