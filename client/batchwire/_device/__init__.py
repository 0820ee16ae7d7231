"""Getting batches onto the trainer's device: pinning, transfer and normalizing."""
