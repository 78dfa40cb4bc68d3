"""What a call of a backbone is given and returns, and how it is intercepted."""
