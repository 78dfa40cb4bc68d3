"""Which rows an epoch holds: weighted draws, repeats and mixtures."""
