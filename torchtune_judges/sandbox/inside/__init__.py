"""Runs within a sandbox, where this folder is all that there is of the package."""
