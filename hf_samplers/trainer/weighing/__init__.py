"""Make a step's gradient that of one big batch."""
