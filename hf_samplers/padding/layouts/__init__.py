"""The ways to run a call on its distinct tokens."""
