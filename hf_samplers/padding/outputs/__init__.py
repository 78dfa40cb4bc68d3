"""Outputs in the padded shapes, which are true wherever they are read."""
