"""The run's folder: atomic writes, which files a run owns, its logs and its stored config."""
