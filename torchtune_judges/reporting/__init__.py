"""What a run leaves behind: metrics, the pair log, held-out evaluation and the report."""
