"""From lengths and settings to an epoch's batches, in NumPy alone."""
