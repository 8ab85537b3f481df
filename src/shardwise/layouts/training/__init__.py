"""Take optimizer steps on a model, in one process or under DDP, FSDP2 or ZeRO."""
