"""Cases of a sweep that run under `make test-slow`, so that `make test` stays short."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
