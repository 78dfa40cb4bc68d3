"""Data loaders that know their position, and Accelerate's checkpoint hooks."""
