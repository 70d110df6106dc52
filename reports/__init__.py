"""The result model and its renderers."""

from .errors import ReportError
from .files import read_report, write_atomically, write_json, write_report
from .latency import Latency
from .merging import merge
from .model import Divergence, Environment, Evidence, Machine, Report, Result, Status, SubjectSummary, Unusual, Verdict

__all__ = [
    "Divergence",
    "Environment",
    "Evidence",
    "Latency",
    "Machine",
    "Report",
    "ReportError",
    "Result",
    "Status",
    "SubjectSummary",
    "Unusual",
    "Verdict",
    "merge",
    "read_report",
    "write_atomically",
    "write_json",
    "write_report",
]
