"""A picture of the cells that a Latin router deals tokens to."""

import numpy as np
from matplotlib.axes import Axes

from quadroute.report.picture import Picture, picture
from quadroute.squares import latin_squares, square_count

_LARGEST_SIDE = 16


def latin_grid(experts: int) -> Picture:
    """The first two squares, overlaid. Of a large grid only a corner is drawn."""
    corner = latin_squares(experts, min(2, square_count(experts)))[:, :_LARGEST_SIDE, :_LARGEST_SIDE]
    side, paired = corner.shape[1], len(corner) == 2
    unused = paired & (corner[0] == corner[-1])

    def draw(axes: Axes) -> None:
        colours = np.ma.masked_array(corner[0], unused)
        axes.imshow(colours, cmap="turbo", alpha=0.4, vmin=-1, vmax=corner[0].max() + 1, interpolation="none")
        for row, column in np.ndindex(side, side):
            axes.text(
                column,
                row,
                ("," if side <= 10 else "\n").join(map(str, corner[:, row, column])),
                color="0.6" if unused[row, column] else "black",
                ha="center",
                va="center",
                fontsize=min(9, 100 / side),
                linespacing=0.9,
            )
        axes.set(xticks=range(side), yticks=range(side), xlabel="column", ylabel="row")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)

    return picture(_caption(experts, side, paired), draw, size=(4.4, 4.4))


def _caption(experts: int, side: int, paired: bool) -> str:
    subject = f"{'A corner of the' if side < experts else 'The'} Latin grid of order {experts}"
    if not paired:
        return (
            f"{subject}: every row and column holds each expert once. quadroute builds no orthogonal pair of "
            "this order, so the router's cells are other sets of experts that cover the pairs evenly."
        )
    return (
        f"{subject}, as two orthogonal squares. A cell names one candidate expert from each, and has the "
        "colour of the first; each ordered pair of experts fills exactly one cell. A token belongs to a "
        "coloured cell, and its router chooses among the candidates there."
    )
