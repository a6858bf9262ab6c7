"""Trains and evaluates a tiny language model with report_to="wandb"."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
config = LlamaConfig(
    vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
)
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (32, 6))]
arguments = TrainingArguments(
    "out",
    use_cpu=True,
    report_to="wandb",
    run_name="tiny",
    max_steps=6,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=3,
    save_strategy="no",
    per_device_train_batch_size=4,
)
trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=data, eval_dataset=data)
trainer.train()
trainer.evaluate()
torch.distributed.destroy_process_group()
