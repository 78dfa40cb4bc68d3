"""Build the trainer's loaders from its arguments."""
