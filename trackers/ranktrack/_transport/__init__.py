"""Carries messages between ranks, through the key-value store of torch.distributed."""
