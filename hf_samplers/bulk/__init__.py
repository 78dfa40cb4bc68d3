"""Run a function over a whole data set, in batches with little padding."""
