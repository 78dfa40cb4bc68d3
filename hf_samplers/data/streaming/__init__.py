"""Batches from iterable data sets, whose lengths are known only as they are read."""
