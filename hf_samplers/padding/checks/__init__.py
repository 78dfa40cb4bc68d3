"""Choose a call's layout, and compare it with the padded backbone."""
