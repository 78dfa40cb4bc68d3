"""The bottom layer: small tools that every other package may use."""
