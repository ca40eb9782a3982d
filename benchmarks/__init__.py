"""Measurements beside the peers. docs/performance.md holds their results."""
