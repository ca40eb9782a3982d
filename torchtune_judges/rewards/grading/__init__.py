"""The math grader. Only `pool` runs in the caller's process; the rest runs in its workers."""
