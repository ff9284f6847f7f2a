"""The pictures of a comparison. A router has the same colour in all of them."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from quadroute.experiments.summary import Entry
from quadroute.report.picture import COLOURS, Picture, picture
from quadroute.runtime.printable import printable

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
_LABEL_CHARACTERS = 28


def style(router: str) -> dict[str, Any]:
    """A line's colour and label. A user's router borrows a colour, and is dashed."""
    label = printable(router)[-_LABEL_CHARACTERS:].lstrip("_")
    if router in _COLOUR_ORDER:
        return {"color": COLOURS[_COLOUR_ORDER.index(router)], "label": label}
    return {"color": COLOURS[zlib.crc32(label.encode()) % len(COLOURS)], "label": label, "linestyle": "--"}


def _curves(axes: Axes, entries: Sequence[Entry], values: Sequence[np.ndarray], label: str) -> None:
    for entry, curve in zip(entries, values, strict=True):
        axes.plot(entry.curve("step"), curve, **style(entry.router))
    axes.set(xlabel="step", ylabel=label)
    axes.locator_params(axis="x", integer=True)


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


def quality_against_balance(entries: Sequence[Entry], dense: Sequence[Entry]) -> Picture:
    def draw(axes: Axes) -> None:
        for entry in dense:
            label = style(entry.router)["label"]
            axes.axhline(entry.mean("valid_perplexity"), color="black", linestyle=":", label=label)
        for entry in entries:
            quality, look = entry.estimate("valid_perplexity"), style(entry.router)
            marker = "s" if look.pop("linestyle", None) else "o"
            axes.errorbar(entry.mean("load_cv"), quality.mean, quality.margin, fmt=marker, capsize=2, **look)
        axes.set(xlabel="load CV of a training batch", ylabel="valid perplexity")
        axes.margins(0.12)
        axes.set_xlim(left=0)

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
