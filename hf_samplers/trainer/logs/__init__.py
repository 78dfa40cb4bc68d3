"""What is said and measured about a run."""
