"""report.html: one or more runs in pictures, in one file that opens offline."""

from torchtune_judges.reporting.report.page import write_evaluation_report, write_report

__all__ = ["write_evaluation_report", "write_report"]
