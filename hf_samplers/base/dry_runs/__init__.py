"""Extra passes that leave no trace."""
