"""Writes the HTML report: charts and tables of one or more runs, in one file that needs no network."""

from torchtune_judges.reporting.report.page import write_evaluation_report, write_report

__all__ = ["write_evaluation_report", "write_report"]
