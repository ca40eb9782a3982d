"""Measurements beside the peers. benchmarks/README.md holds their results."""
