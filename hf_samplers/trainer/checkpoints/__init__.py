"""Save a run, and go on from where it was saved."""
