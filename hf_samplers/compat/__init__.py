"""Samplers and loaders under the names that people know from elsewhere."""
