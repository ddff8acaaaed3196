"""The errors raised for a report that cannot be accepted."""


class ReportError(ValueError):
    """A report that cannot be accepted. The message names the path at fault, and the fix."""


class ReportTooLargeError(ReportError):
    """The report is past one of the stated limits."""
