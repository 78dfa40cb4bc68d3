"""What each strategy would save on a data set, before any training."""
