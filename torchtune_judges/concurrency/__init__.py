"""Threads and event loops for judges, rewards and tools. This loads no torch."""
