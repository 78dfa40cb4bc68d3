"""Evaluate on batches of any size and order."""
