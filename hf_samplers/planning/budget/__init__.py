"""Batches of rows of like length within a budget or a row count, and the steps that they make."""
