"""What a run leaves behind: metrics, the pair log and held-out evaluation."""
