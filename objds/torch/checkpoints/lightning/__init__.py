"""What `objds.torch.lightning.CheckpointIO` does inside a trainer."""
