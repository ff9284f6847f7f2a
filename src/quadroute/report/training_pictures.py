"""The pictures of a comparison. A router has the same colour in all of them."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from quadroute.experiments.summary import Entry
from quadroute.latin.squares import latin_squares, square_count
from quadroute.report.picture import COLOURS, Picture, picture
from quadroute.runtime.progress import printable

_COLOUR_ORDER = (
    "latin",
    "switch",
    "hash",
    "loss-free",
    "quantile",
    "latin-position",
    "dense",
    "simplex",
    "top-k",
    "hash-balanced",
)
_LARGEST_GRID = 16
_LABEL_CHARACTERS = 28


def style(router: str) -> dict[str, str]:
    """A line's colour and label. A user's router borrows a colour, and is dashed."""
    label = printable(router)[-_LABEL_CHARACTERS:].lstrip("_")
    if router in _COLOUR_ORDER:
        return {"color": COLOURS[_COLOUR_ORDER.index(router)], "label": label}
    return {"color": COLOURS[zlib.crc32(label.encode()) % len(COLOURS)], "label": label, "linestyle": "--"}


def _curves(axes: Axes, entries: Sequence[Entry], values: Sequence[np.ndarray], label: str) -> None:
    for entry, curve in zip(entries, values, strict=True):
        axes.plot(entry.curve("step"), curve, **style(entry.router))  # type: ignore[arg-type]
    axes.set(xlabel="step", ylabel=label)
    axes.figure.legend(loc="outside upper center", ncols=3)


def loss_curves(entries: Sequence[Entry]) -> Picture:
    losses = [entry.curve("loss") for entry in entries]
    return picture("Training loss, in nats a token.", lambda axes: _curves(axes, entries, losses, "loss"))


def loss_differences(entries: Sequence[Entry]) -> Picture:
    differences = [entry.curve("loss") - entries[0].curve("loss") for entry in entries]
    return picture(
        f"Training loss above that of {entries[0].router}, on the same batches.",
        lambda axes: _curves(axes, entries, differences, "difference in loss"),
    )


def balance_curves(entries: Sequence[Entry]) -> Picture:
    def draw(axes: Axes) -> None:
        _curves(axes, entries, [entry.curve("load_cv") for entry in entries], "load CV")
        axes.set_ylim(bottom=0)

    return picture("Unevenness of each batch's load, over training.", draw)


def plot_quality_against_balance(axes: Axes, entries: Sequence[Entry], split: str = "valid") -> None:
    """One point a router, with its interval over seeds."""
    for entry in entries:
        quality, look = entry.estimate(f"{split}_perplexity"), style(entry.router)
        marker = "s" if look.pop("linestyle", None) else "o"
        axes.errorbar(entry.mean("load_cv"), quality.mean, quality.margin, fmt=marker, capsize=2, **look)  # type: ignore[arg-type]
    axes.set(xlabel="load CV of a training batch", ylabel=f"{split} perplexity")
    axes.margins(0.12)
    axes.set_xlim(left=0)


def quality_against_balance(entries: Sequence[Entry]) -> Picture:
    def draw(axes: Axes) -> None:
        plot_quality_against_balance(axes, entries)
        axes.figure.legend(loc="outside upper center", ncols=3)

    return picture("Quality against balance: the lower left corner is best.", draw)


def load_by_expert(entry: Entry) -> Picture:
    curves = entry.runs[0].curves
    load = np.array(curves["load"], dtype=float)
    spans, layers, experts = load.shape
    relative = (load / load.mean(2, keepdims=True).clip(1e-9)).reshape(spans, -1).T

    def draw(axes: Axes) -> None:
        extent = (0, curves["step"][-1], layers * experts, 0)
        image = axes.imshow(
            relative, cmap="RdBu_r", vmin=0, vmax=2, aspect="auto", interpolation="none", extent=extent
        )
        axes.hlines(np.arange(1, layers) * experts, 0, curves["step"][-1], color="black", linewidth=0.8)
        axes.set_yticks((np.arange(layers) + 0.5) * experts, [f"layer {layer}" for layer in range(layers)])
        axes.set(xlabel="step", title=style(entry.router)["label"])
        axes.spines[:].set_visible(True)
        axes.figure.colorbar(image, ax=axes, label="load / mean load", extend="max")

    caption = f"{entry.router}: load by expert over time, one row an expert. White is an even share."
    return picture(caption, draw, size=(4.4, 2.4))


def objective_against_matvecs(traces: Mapping[str, Mapping[str, Sequence[float]]], subject: str) -> Picture:
    def draw(axes: Axes) -> None:
        for index, (name, trace) in enumerate(traces.items()):
            axes.loglog(
                trace["matvecs"], trace["gaps"], marker="" if index else "o", markersize=3, label=name
            )
        axes.set(xlabel="matvecs for each problem", ylabel="share of the excess objective left")
        axes.figure.legend(loc="outside upper center", ncols=2)

    return picture(f"{subject}: objective against matvecs, each rival at its best step size.", draw)


def latin_grid(experts: int) -> Picture:
    """The first two squares, overlaid. Of a large grid only a corner is drawn."""
    squares = latin_squares(experts, min(2, square_count(experts)))
    corner = squares[:, :_LARGEST_GRID, :_LARGEST_GRID]
    side = corner.shape[1]

    def draw(axes: Axes) -> None:
        axes.imshow(corner[0], cmap="turbo", alpha=0.4, vmin=0, vmax=experts - 1, interpolation="none")
        for row, column in np.ndindex(side, side):
            label = ("," if side <= 10 else "\n").join(map(str, corner[:, row, column]))
            axes.text(
                column, row, label, ha="center", va="center", fontsize=min(9, 90 / side), linespacing=0.9
            )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="column", ylabel="row")

    pairs = " Each ordered pair of experts fills exactly one cell." if len(corner) > 1 else ""
    caption = (
        f"{'A corner of the' if side < experts else 'The'} Latin grid of order {experts}. A cell names one "
        f"candidate expert from each square, and every row and column holds each expert once.{pairs} A token "
        "belongs to a cell whose candidates differ, and its router chooses among them."
    )
    return picture(caption, draw, size=(4.4, 4.4))
