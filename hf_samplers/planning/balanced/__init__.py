"""The stock Trainer's steps, each split into batches so that the ranks finish together."""
