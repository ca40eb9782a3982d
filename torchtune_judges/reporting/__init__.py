"""Reports on a run: training metrics, the pair log, alarms, terminal summaries and the HTML report."""
