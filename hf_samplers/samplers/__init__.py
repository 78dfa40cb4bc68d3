"""Torch samplers: batch samplers over a plan, index samplers and streams."""
