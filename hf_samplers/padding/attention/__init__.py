"""Attention that keeps the rows of a packed sequence apart."""
