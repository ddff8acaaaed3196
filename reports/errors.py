"""Why a report cannot be taken."""


class ReportError(ValueError):
    """The message names the path at fault, and the fix."""


class ReportTooLargeError(ReportError):
    """The report is past one of the stated limits."""
