"""The terminal screen on which a person labels pairs."""
