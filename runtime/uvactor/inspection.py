"""Reports on the actors of a running process. `uvactor inspect` prints them."""

from ._inspection.endpoint import get_open_systems
lazy from ._inspection.client import InspectionError, fetch_report, fetch_reports
lazy from ._inspection.report import ActorReport, ProcessReport, SystemReport

__all__ = [
    "ActorReport",
    "InspectionError",
    "ProcessReport",
    "SystemReport",
    "fetch_report",
    "fetch_reports",
    "get_open_systems",
]
