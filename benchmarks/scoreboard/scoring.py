"""From rows to grades, the table and the targets."""

from decodercheck.causes import Cause

CAUGHT = {"float32": 1.0, "bfloat16": 0.95}
SHARE_OF_PEER_MISSES = 0.1
LAYER_RIGHT, CAUSE_RIGHT, CAUSE_WRONG = 0.95, 0.9, 0.02


def is_caught(row):
    return row["verdict"] == "fail"


def layers(row):
    return {each["layer"] for each in row["failures"]} - {None}


def is_layer_right(row):
    return layers(row) == {row["layer"]}


def causes(row):
    """The names of the causes given. Words that start with no known phrase stand for themselves."""
    longest_first = sorted(Cause, key=lambda cause: -len(cause.phrase))
    said = {each["cause"] for each in row["failures"]} - {None}
    return {next((cause.name for cause in longest_first if text.startswith(cause.phrase)), text) for text in said}


def cause_grade(row):
    named, right = causes(row), {row["right_cause"]} - {None}
    if named - right:
        return "wrong"
    return "right" if named == right and is_caught(row) else "unknown"


def remarks(row):
    where = "all layers" if row["layer"] is None else f"layer {row['layer']}"
    title = f"{row['fault']} ({where}, {row['dtype']}, {row['spec']})"
    for note in row.get("raised", ())[:1]:
        yield f"raised         {title}: {note}"
    if not is_caught(row):
        yield f"missed         {title}: {' '.join([row['verdict'], *row['errors']])}"
        return
    if row["layer"] is not None and not is_layer_right(row):
        yield f"wrong layer    {title}: {sorted(layers(row)) or 'none given'}"
    if (grade := cause_grade(row)) != "right":
        laws = ", ".join(each["law"] for each in row["failures"])
        yield f"{grade + ' cause':<15}{title}: {sorted(causes(row))} for {row['right_cause']}, from {laws}"


def _groups(rows, *keys):
    for values in sorted({tuple(row[key] for key in keys) for row in rows}):
        yield values, [row for row in rows if tuple(row[key] for key in keys) == values]


def _peers(rows):
    return list(rows[0].get("peers", ()))


def _share(flags):
    flags = list(flags)
    return f"{sum(flags)}/{len(flags)} ({sum(flags) / len(flags):.0%})" if flags else "-"


def table(rows):
    peers = _peers(rows)
    head = ["Spec", "dtype", "Caught", "Layer right", "Cause right", "Cause wrong", "Shown once"]
    lines = [head + [f"{peer} {column}" for peer in peers for column in ("caught", "false alarms")]]
    lines.append(["---"] * len(lines[0]))
    for labels, group in _groups(rows, "spec", "dtype"):
        cells = [*labels, _share(map(is_caught, group))]
        cells.append(_share(is_layer_right(row) for row in group if row["layer"] is not None))
        cells += [_share(cause_grade(row) == grade for row in group) for grade in ("right", "wrong")]
        cells.append(_share(row["shown"] == 1 for row in group if is_caught(row)))
        for peer in peers:
            cells.append(_share(bool(row["peers"][peer]["caught"]) for row in group))
            cells.append(_share({row["host"]: bool(row["peers"][peer]["false_alarms"]) for row in group}.values()))
        lines.append(cells)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def unmet_targets(rows):
    """The targets hold with a Spec."""
    rows = [row for row in rows if row["spec"] == "with"]
    for (dtype,), group in _groups(rows, "dtype"):
        caught = sum(map(is_caught, group))
        if caught < CAUGHT[dtype] * len(group):
            yield f"{dtype}: caught {caught} of {len(group)}, under {CAUGHT[dtype]:.0%}"
        theirs = [sum(not row["peers"][peer]["caught"] for row in group) for peer in _peers(group)]
        if theirs and len(group) - caught > SHARE_OF_PEER_MISSES * min(theirs):
            yield f"{dtype}: {len(group) - caught} misses, over {SHARE_OF_PEER_MISSES:.0%} of a peer's {min(theirs)}"
    located = [is_layer_right(row) for row in rows if row["layer"] is not None]
    if sum(located) < LAYER_RIGHT * len(located):
        yield f"layer right for {_share(located)}, under {LAYER_RIGHT:.0%}"
    right, wrong = ([cause_grade(row) == grade for row in rows] for grade in ("right", "wrong"))
    if sum(right) < CAUSE_RIGHT * len(rows):
        yield f"cause right for {_share(right)}, under {CAUSE_RIGHT:.0%}"
    if sum(wrong) > CAUSE_WRONG * len(rows):
        yield f"cause wrong for {_share(wrong)}, over {CAUSE_WRONG:.0%}"
