"""The rows as Markdown."""

import re
from collections import Counter, defaultdict

START, END = "<!-- survey: start -->", "<!-- survey: end -->"
FAMILIES = ("shape", "causal", "residual", "norm", "cache", "padding", "batch", "position", "state", "grad", "parity")


def render(rows):
    rows = sorted(rows, key=lambda row: row["architecture"])
    return "\n\n".join([headline(rows), *_passes(rows), *_failures(rows), *_without_verdict(rows)])


def write(page, text):
    """Replace what lies between the page's markers, or add it with them."""
    before, _, rest = (page.read_text() if page.exists() else "").partition(START)
    after = rest.partition(END)[2] or "\n"
    page.write_text(f"{before}{START}\n\n{text}\n\n{END}{after}")


def headline(rows):
    counts = Counter(row["verdict"] for row in rows)
    return (
        f"{len(rows)} architectures of transformers {rows[0]['transformers']}, {rows[0]['profile']} profile: "
        f"{counts['pass']} pass, {counts['fail']} fail and {counts['error'] + counts['crash']} have no verdict."
    )


def _escaped(text):
    return re.sub(r"([\\`*_|<>\[\]&~$])", r"\\\1", " ".join(text.split()))


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def _table(header, lines):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))


def _coverage(row):
    missing = [family for family in FAMILIES if family not in row["held"]]
    return f"all but {', '.join(missing)}" if missing else "all"


def _passes(rows):
    groups = defaultdict(list)
    for row in rows:
        if row["verdict"] == "pass":
            groups[_coverage(row)].append(row["architecture"])
    if groups:
        yield "### Passes"
        yield f"Grouped by the families that held, out of {', '.join(FAMILIES)}. The others were skipped."
        ordered = sorted(groups.items(), key=lambda group: (group[0].count(","), -len(group[1])))
        yield "\n".join(f"- **{held.capitalize()}** ({len(names)}): {_code(names)}" for held, names in ordered)


def _failures(rows):
    lines = []
    for row in rows:
        laws = defaultdict(list)
        for failure in row["failures"]:
            laws[failure["script"]].append(failure["law"])
        parity = "skipped" if "parity" in row["skipped"] else "ran"
        for script, broken in laws.items():
            link = f"[{_escaped(script)}](../benchmarks/survey/finds/{script})" if script else "**none**"
            lines.append([_code([row["architecture"]]), _code(broken), link, ", ".join(row["held"]), parity])
    if lines:
        yield "### Failures"
        yield _table(["Architecture", "Broken laws", "Confirmed by", "Families that held", "Parity"], lines)


def _without_verdict(rows):
    lines = [
        [_code([row["architecture"]]), "Crash: " * (row["verdict"] == "crash") + _escaped(_brief(row["why"]))]
        for row in rows
        if row["verdict"] in ("error", "crash")
    ]
    if lines:
        yield "### No verdict"
        yield _table(["Architecture", "Why not"], lines)


def _brief(reason):
    reason = " ".join((reason or "No law could run.").split())
    return reason if len(reason) <= 240 else reason[:240].rpartition(" ")[0] + " …"
