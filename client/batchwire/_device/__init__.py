"""Getting batches onto the trainer's device."""
