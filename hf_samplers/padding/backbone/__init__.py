"""Run a backbone's call: alone, with later batches, or to start generating."""
