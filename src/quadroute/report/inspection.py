"""The result of `inspect`, as tables and a page."""

from collections.abc import Sequence
from statistics import mean

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from quadroute.pretrained.measure.inspection import Inspection, LayerProfile
from quadroute.report.page import Page, Section
from quadroute.report.picture import Picture, picture
from quadroute.report.table import Table, cell

_PARTS = 8


def numbers(experts: Sequence[int]) -> str:
    return ", ".join(map(str, experts)) or "-"


def layer_table(result: Inspection) -> Table:
    columns = [
        "layer",
        "least load",
        "most load",
        "max violation",
        "never reached",
        "closest pair",
        "their cosine",
    ]
    rows = []
    for layer in result.layers:
        loads = [cell(load / result.tokens, ".1%") for load in (min(layer.load), max(layer.load))]
        pair = [[f"{p.first}, {p.second}", cell(p.similarity, ".2f")] for p in layer.overlaps] or [["-", "-"]]
        rows.append(
            [str(layer.index), *loads, cell(layer.max_violation, ".2f"), str(len(layer.unreached)), *pair[0]]
        )
        rows[-1] += [cell(violation, ".2f") for violation in layer.rank_violation or ()]
    caption = "Load is an expert's share of the tokens. Violation is (largest - mean) / mean."
    if result.layers[0].rank_violation:
        columns += ["rank violation", "if reordered"]
        caption += " The order is planned on half of the text, and ranks are measured on the other half."
    return Table(columns, rows, caption)


def budget_table(result: Inspection) -> Table:
    first = result.layers[0]
    possible = sorted(first.expert_errors, reverse=True)[1:]
    # The counts that people ask for are round shares of the whole: the nearest to each eighth.
    shares = [result.experts * part / _PARTS for part in range(_PARTS - 1, 0, -1)]
    counts = dict.fromkeys(min(possible, key=lambda n: abs(n - share)) for share in shares if possible)
    options = [
        *(
            (f"--top-k {k}", [each.top_k_errors[k] for each in result.layers])
            for k in range(result.top_k - 1, 0, -1)
        ),
        *((f"--keep-experts {n}", [each.expert_errors[n] for each in result.layers]) for n in counts),
    ]
    rows = [[option, cell(mean(errors), ".2%"), cell(max(errors), ".2%")] for option, errors in options]
    caption = "Predicted relative squared error of a layer's output, before shrink's repairs."
    return Table(["option", "mean layer", "worst layer"], rows, caption)


def inspection_page(result: Inspection) -> Page:
    layers = result.layers
    worst = max(layers, key=lambda layer: layer.max_violation)
    unreached = sum(len(layer.unreached) for layer in layers)
    verdict = [
        f"{len(layers)} layers of {result.experts} experts, top-{result.top_k}, {result.tokens:,} tokens.",
        f"Load is least even in layer {worst.index}, whose busiest expert takes "
        f"{1 + worst.max_violation:.1f} times the mean.",
        f"Experts never reached: {unreached}." if unreached else "Every expert was reached.",
    ]
    errors = [
        _curves("Error at each top-k.", "top-k", [layer.top_k_errors for layer in layers]),
        _curves("Error at each expert count.", "experts kept", [layer.expert_errors for layer in layers]),
    ]
    sections = [
        Section("What a smaller model would cost", [budget_table(result), *errors]),
        Section("Load", [layer_table(result), _load_map(result, "expert", [layer.load for layer in layers])]),
        Section("Overlap", _overlap_blocks(layers)),
    ]
    if loads := [layer.rank_load for layer in layers if layer.rank_load]:
        rows = [[str(layer.index), *map(str, load)] for layer, load in zip(layers, loads, strict=True)]
        table = Table(
            ["layer", *(f"rank {rank}" for rank in range(len(loads[0])))], rows, "Tokens for each rank."
        )
        sections.append(Section("Expert-parallel ranks", [_load_map(result, "rank", loads), table]))
    return Page(f"Routing in {result.model}", verdict, sections)


def _overlap_blocks(layers: list[LayerProfile]) -> list[Picture | Table]:
    closest = max(layers, key=lambda layer: np.max(layer.similarity))
    rows = [
        [
            str(layer.index),
            "; ".join(f"{p.first} and {p.second} ({p.similarity:.2f})" for p in layer.overlaps),
            numbers(layer.unreached),
        ]
        for layer in layers
    ]
    caption = f"Mean cosine of expert outputs in layer {closest.index}, which has the closest pair."
    return [
        _heat_map(caption, closest.similarity, "expert", "expert", range(len(closest.load))),
        Table(["layer", "closest pairs (cosine)", "never reached"], rows, labels=3),
    ]


def _load_map(result: Inspection, holder: str, loads: list[list[int]]) -> Picture:
    relative = np.array(loads) / np.mean(loads, axis=1, keepdims=True)
    indices = [layer.index for layer in result.layers]
    return _heat_map(f"Load of each {holder} over the layer's mean.", relative, holder, "layer", indices)


def _heat_map(caption: str, values: ArrayLike, across: str, down: str, rows: Sequence[int]) -> Picture:
    def draw(axes: Axes) -> None:
        axes.figure.colorbar(axes.imshow(values, aspect="auto", cmap="Blues", interpolation="none"))
        ticks = range(0, len(rows), -(-len(rows) // 8))
        axes.set_yticks(ticks, [str(rows[tick]) for tick in ticks])
        axes.locator_params(axis="x", integer=True)
        axes.set(xlabel=across, ylabel=down)

    return picture(caption, draw)


def _curves(caption: str, across: str, errors: list[dict[int, float]]) -> Picture:
    def draw(axes: Axes) -> None:
        values = np.array([list(layer.values()) for layer in errors])
        axes.plot(list(errors[0]), values.T, color="0.8", linewidth=0.6)
        axes.plot(list(errors[0]), values.mean(0), ".-", color="C0")
        axes.locator_params(axis="x", integer=True)
        axes.set(xlabel=across, ylabel="relative squared error")

    return picture(f"{caption} Grey lines are layers, and the blue one is their mean.", draw)
