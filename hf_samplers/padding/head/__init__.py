"""Run a language model's head on the labelled positions."""
