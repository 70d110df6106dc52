"""Latency against prompt length, as inline SVG. Names stay in the page's legend, so no user's text gets in here."""

import io
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple
from xml.etree import ElementTree

from markupsafe import Markup

from ..latency import Latency
from ..wording import CONFORMANCE, figure
from .outline import Timing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_INK = "#010203"  # stands for the colour that the page's style gives
_COLOURS = 6
_MARKERS = {"o": "\u25cf", "s": "\u25a0", "^": "\u25b2", "D": "\u25c6", "v": "\u25bc"}
_WRONG_MARKER = ("X", "\u2716")
_STYLE = {
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "axes.spines.left", "axes.unicode_minus"), False),
    **{"grid.color": _INK, "grid.alpha": 0.2, "axes.grid": True, "axes.grid.axis": "y", "axes.axisbelow": True},
    **{"ytick.major.size": 0, "ytick.minor.size": 0, "xtick.minor.size": 0, "svg.fonttype": "none"},
}


class Series(NamedTuple):
    timing: Timing
    colour: str  # a class
    marker: str
    symbol: str  # the marker, as text


class Charts(NamedTuple):
    legend: list[Series]
    panels: list[tuple[str, Markup]]  # with their titles


def charts(timings: Sequence[Timing]) -> Charts:
    markers = list(_MARKERS.items())
    legend = [
        Series(each, f"s{index % _COLOURS}", *(_WRONG_MARKER if each.is_wrong else markers[index % len(markers)]))
        for index, each in enumerate(timings)
    ]
    panels: list[tuple[str, Markup]] = []
    for batch, is_decode in sorted({(row.batch, row.phase == "decode") for each in timings for row in each.rows}):
        phase = "decode" if is_decode else "prefill"
        rows = [[row for row in each.rows if (row.batch, row.phase) == (batch, phase)] for each in timings]
        drawn = [(series, sorted(own, key=lambda row: row.prompt)) for series, own in zip(legend, rows, strict=True)]
        title = f"{phase}, batch {batch}"
        panels.append((title, _inline(_draw([each for each in drawn if each[1]], str(len(panels))), title)))
    return Charts(legend, panels)


def _draw(drawn: Sequence[tuple[Series, list[Latency]]], salt: str) -> str:
    # Late, as it costs more than all the rest of a page.
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE, {"svg.hashsalt": salt}]):
        canvas = Figure(figsize=(4.6, 2.9))
        axes = canvas.add_axes((0.15, 0.17, 0.82, 0.79))
        prompts = sorted({row.prompt for _, rows in drawn for row in rows})
        if len(prompts) > 1:
            _curves(axes, drawn, prompts)
        else:
            _bars(axes, [(series, row) for series, rows in drawn for row in rows])
        axes.set_ylabel("p50, ms")
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
        canvas.savefig(out := io.StringIO(), format="svg", transparent=True)
    return out.getvalue()


def _curves(axes: "Axes", drawn: Sequence[tuple[Series, list[Latency]]], prompts: list[int]) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    for series, rows in drawn:
        x, times = [row.prompt for row in rows], [row.p50_ms for row in rows]
        dashes = "--" if series.timing.is_wrong else "-"
        axes.plot(x, times, dashes, marker=series.marker, markersize=5.5, color=_INK, gid=series.colour)
        for row in rows:
            _interval(axes, row.prompt, row, series.colour)
    times = [row.p50_ms for _, rows in drawn for row in rows]
    if 0 < 30 * min(times) < max(times):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.12)
    axes.set_xscale("log", base=2)
    ticks = prompts[:1]
    for prompt in prompts:
        if prompt > ticks[-1] * (prompts[-1] / max(prompts[0], 1)) ** 0.11:  # room for its label
            ticks.append(prompt)
    axes.set_xticks(ticks, [f"{prompt:,}" for prompt in ticks])
    axes.set_xticks([], minor=True)
    axes.set_xlabel("prompt length")


def _bars(axes: "Axes", drawn: Sequence[tuple[Series, Latency]]) -> None:
    for place, (series, row) in enumerate(drawn):
        is_wrong = series.timing.is_wrong
        dashes = "--" if is_wrong else "-"
        fill = "none" if is_wrong else _INK
        axes.bar(place, row.p50_ms, 0.6, facecolor=fill, edgecolor=_INK, linestyle=dashes, gid=series.colour)
        _interval(axes, place, row, None)
        top = max((row.p50_ms, *(row.p50_interval_ms or ())))
        text = f"{CONFORMANCE['fail']}\n" * is_wrong + figure(row.p50_ms)
        axes.annotate(text, (place, top), xytext=(0, 4), textcoords="offset points", ha="center")
    axes.set_xlim(-1, len(drawn))
    axes.set_ylim(0, axes.get_ylim()[1] * 1.2)
    axes.set_xticks(range(len(drawn)), [f"#{series.timing.of.number}" for series, _ in drawn])
    axes.set_xlabel(f"prompt length {drawn[0][1].prompt:,}")


def _interval(axes: "Axes", x: int, row: Latency, colour: str | None) -> None:
    if row.p50_interval_ms:
        axes.plot([x, x], row.p50_interval_ms, marker="_", markersize=9, linewidth=1, color=_INK, gid=colour)


def _inline(svg: str, title: str) -> Markup:
    """The page's policy forbids style attributes, and its colours follow the reader's scheme."""
    root = ElementTree.fromstring(svg.replace(_INK, "currentColor"))
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element[:] = [child for child in element if not child.tag.endswith(("}metadata", "}style"))]
        given, name = element.attrib, element.get("id", "")
        styles = (declaration.partition(":") for declaration in given.pop("style", "").split(";"))
        given |= {key.strip(): value.strip() for key, _, value in styles if value and "font" not in key}
        element.attrib = {key.rpartition("}")[2]: value for key, value in given.items()}
        if element.tag == "g" and name:  # these recur, in one chart and from one to the next
            del element.attrib["id"]
            if re.fullmatch(r"s\d", name):
                element.set("class", name)
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": f"p50 latency of {title}"}
    return Markup(ElementTree.tostring(root, encoding="unicode"))
