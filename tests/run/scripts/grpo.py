"""TRL's GRPO on a tiny model, with its table of completions."""

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer


def length_reward(completions, **_):
    return [float(len(completion)) for completion in completions]


set_seed(0)
words = ["<pad>", "<eos>", "a", "bb", "ccc", "dddd"]
splitter = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="<pad>"))
splitter.pre_tokenizer = pre_tokenizers.Whitespace()
config = LlamaConfig(
    vocab_size=len(words), hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
)
GRPOTrainer(
    LlamaForCausalLM(config),
    reward_funcs=length_reward,
    args=GRPOConfig(
        "out",
        use_cpu=True,
        bf16=False,
        report_to="wandb",
        max_steps=3,
        logging_steps=1,
        log_completions=True,
        num_generations=2,
        per_device_train_batch_size=2,
        max_completion_length=4,
        save_strategy="no",
    ),
    train_dataset=Dataset.from_dict({"prompt": ["a bb", "ccc", "dddd a", "bb"] * 2}),
    processing_class=PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>", eos_token="<eos>"),
).train()
torch.distributed.destroy_process_group()
