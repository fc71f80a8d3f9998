"""A self-contained HTML report on whether selection helped and on what the losses show."""

from sbloader._report.page import report

__all__ = ["report"]
