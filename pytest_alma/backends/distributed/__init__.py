"""One model on several ranks, by torch.distributed."""
