"""Saves a run and resumes it.

`manager` decides when, `format` reads and writes the files, and `fingerprint` checks that a checkpoint
belongs to this run. To save one more object, give it `state_dict` and `load_state_dict`, and name it in the
run's `TrainingState`.
"""
