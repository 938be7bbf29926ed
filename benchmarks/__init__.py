"""Measurements that the docs publish. Run one with `python -m benchmarks.NAME`."""
