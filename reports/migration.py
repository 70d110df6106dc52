"""Typed fields for reports that were stored with prose alone. Only here is prose parsed, as that release wrote it."""

import json
from functools import cache
from importlib.resources import files

from .model import Report


def migrate_report(report: Report) -> Report:
    for result in report.results:
        if "is_applicable" in result.model_fields_set:
            continue
        # Through `vars`, so that `model_fields_set` still lists what the file holds.
        vars(result).update(
            is_applicable=not (result.status == "skip" and (result.reason or "").startswith("It applies to")),
            cause_id=_read_released_causes().get((result.cause or "").partition(": ")[0]),
        )
        if result.evidence and result.evidence.site:
            vars(result.evidence).update(site_kind=result.evidence.site.partition(" (")[0].rpartition(", ")[2])
    return report


@cache
def _read_released_causes() -> dict[str, str]:
    """The `cause_id` of each phrase. The table is frozen, so that the current phrases may change."""
    return json.loads(files(__package__).joinpath("released_causes.json").read_bytes())
