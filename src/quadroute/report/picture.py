"""Matplotlib charts as SVG, in one style and at a size that a phone can show."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from io import StringIO
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart under colour blindness, then three of Paul Tol's.
COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#000000",
    "#882255",
    "#999933",
    "#888888",
)

_LEGEND_CHARACTERS = 70
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": f"cycler(color={[colour[1:] for colour in COLOURS]})",
    "axes.formatter.useoffset": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "svg.fonttype": "none",
    "svg.hashsalt": "quadroute",
    # A dollar sign in a user's label is not the start of a formula.
    "text.parse_math": False,
}


@dataclass(frozen=True)
class Picture:
    svg: str
    caption: str


def picture(
    caption: str, draw: Callable[[Axes], object], *, size: tuple[float, float] = (4.4, 3.2)
) -> Picture:
    """Call `draw` on fresh axes of `size` inches. Whatever it labels gets a legend."""
    with rc_context(_STYLE), warnings.catch_warnings():
        # Text stays text in the SVG, so the browser's fonts draw what matplotlib's lack.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=size, layout="constrained")
        axes = figure.add_subplot()
        draw(axes)
        _add_legend(axes)
        svg = StringIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Picture(svg.getvalue(), caption)


def _add_legend(axes: Axes) -> None:
    """Above the axes, in as many columns as the longest label leaves room for."""
    if labels := axes.get_legend_handles_labels()[1]:
        columns = max(1, _LEGEND_CHARACTERS // (max(map(len, labels)) + 5))
        axes.figure.legend(loc="outside upper center", ncols=columns, columnspacing=1, handlelength=1.4)
