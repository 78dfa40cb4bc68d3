"""Batches in a bounded number of shapes, for compiled models."""
