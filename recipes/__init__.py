"""The recipes that `tune run` launches. Copy one to fork it."""
