"""Batch samplers, and the loaders that turn their batches into whole steps."""
