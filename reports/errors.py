"""The error of reading or writing a report."""

from .wording import one_line


class ReportError(ValueError):
    """A file cannot be read as a report, or replaced by one. The message is one line, with the file and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))
