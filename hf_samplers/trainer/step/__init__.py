"""Run the batches of a training step."""
