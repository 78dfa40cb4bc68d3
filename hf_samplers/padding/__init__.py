"""Run a Transformers model on each distinct token once, without its padding."""
