"""Worked examples. This file lets a config name them as `examples.<file>`."""
