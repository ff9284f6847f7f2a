"""The solver experiment: its success criteria, and its tables."""

from benchmarks.results_page.wording import judged
from quadroute.experiments.race import SOLVER
from quadroute.report.table import Table, cell


def races(solver):
    return [
        (task, method, race["optimisers"])
        for task in solver["tasks"]
        for method, race in task["races"].items()
    ]


def relative_loss(task, figures):
    return figures["loss_change"] / task["trained"]["loss"]


def matvec_criterion(solver, rival):
    counts = [
        (rows[rival]["matvecs_to_equal"] or solver["rival_budget"], rows[SOLVER]["matvecs_to_equal"])
        for _, _, rows in races(solver)
    ]
    ratios = [theirs / ours for theirs, ours in counts]
    lost = [theirs for theirs, ours in counts if theirs < 2 * ours]
    capped = any(rows[rival]["matvecs_to_equal"] is None for _, _, rows in races(solver))
    needs = f"{min(ratios):.1f} to {'over ' * capped}{max(ratios):.1f}"
    figure = f"it holds in {len(ratios) - len(lost)} of {len(ratios)} cases"
    figure += f"; the rival needs {needs} times as many"
    figure += f", and at most {max(lost):.0f} matvecs in the other {len(lost)}" if lost else ""
    return [f"Equal objective in half the matvecs of {rival}", judged(not lost, figure)]


def harm_criterion(solver, stage, name):
    fits = [(task, fit[stage]) for task in solver["tasks"] for fit in task["fits"].values()]
    rises = {figure: [f for _, f in fits if f[f"{figure}_change"] > 0] for figure in ("loss", "error")}
    clear = {
        figure: sum(f[f"{figure}_change"] > 2 * f[f"{figure}_change_se"] for f in found)
        for figure, found in rises.items()
    }
    changed = sum(figures["loss_change"] != 0 for _, figures in fits)
    figure = (
        f"of {len(fits)} fits, {changed} changed the model; loss rose in {len(rises['loss'])} "
        f"and error in {len(rises['error'])} "
        f"({clear['loss']} and {clear['error']} by over two standard errors); the worst changes were "
        f"{max(relative_loss(*fit) for fit in fits):+.2%} and "
        f"{100 * max(f['error_change'] for _, f in fits):+.2f} points"
    )
    return [name, judged(not any(rises.values()), figure)]


def gain_criterion(solver, name, *, overfitted):
    gains = {
        task["name"]: relative_loss(task, task["fits"][f"groups, at most {task['top_k']}"]["as_left"])
        for task in solver["tasks"]
        if ("overfitted" in task["name"]) == overfitted
    }
    figure = "; ".join(f"{gain:+.2%} ({model})" for model, gain in gains.items())
    return [name, judged(min(gains.values()) <= -0.01, figure)]


def solver_criteria(solver):
    ours = [rows[SOLVER] for _, _, rows in races(solver)]
    negative, off = (max(row[figure] for row in ours) for figure in ("negative", "sum_error"))
    sparse = [
        (rows[SOLVER], rows["softmax descent"]) for _, method, rows in races(solver) if method == "groups"
    ]
    active, cost = (
        [a[figure] / b[figure] for a, b in sparse] for figure in ("active_experts", "inference_ms")
    )
    rows = [
        matvec_criterion(solver, "projected gradient"),
        matvec_criterion(solver, "softmax descent"),
        [
            "Exactly feasible",
            judged(
                negative == 0 and off < 1e-14,
                f"lowest weight {-negative + 0:g}, sums within {off:.0e} of one",
            ),
        ],
        harm_criterion(solver, "as_left", "No rise in test loss or error, as `fit_router` leaves the model"),
        harm_criterion(solver, "all_fits", "The same with rejected fits put in place"),
        gain_criterion(
            solver,
            "A fit lowers an overfitted model's loss by 1%, with only its own one or two experts active",
            overfitted=True,
        ),
        gain_criterion(solver, "The same for a well-trained model", overfitted=False),
        [
            "Sparser and cheaper than a softmax mixture",
            judged(
                max(active) < 1 and max(cost) < 1,
                f"{min(active):.2f} to {max(active):.2f} of its active experts, {min(cost):.2f} to "
                f"{max(cost):.2f} of its time",
            ),
        ],
    ]
    return Table(["Active-set CG", "Result"], rows, labels=2)


def outcome(task, figures):
    return [
        f"{relative_loss(task, figures):+.2%}",
        f"{100 * figures['error_change']:+.2f}",
        *(
            format(figures[name], style)
            for name, style in (("active_experts", ".2f"), ("load_cv", ".2f"), ("inference_ms", ".1f"))
        ),
    ]


OUTCOME = ["test loss", "error, points", "active experts", "load CV", "ms a batch"]


def fits_table(solver):
    rows = []
    for task in solver["tasks"]:
        trained = task["trained"]
        rows.append(
            [
                task["name"],
                "as trained",
                "",
                f"{trained['loss']:.3f}",
                f"{100 * trained['error']:.2f}",
                *outcome(task, {**trained, "loss_change": 0, "error_change": 0})[2:],
            ]
        )
        rows += [
            ["", name, f"{sum(fit['moved'])}, {sum(fit['kept'])}", *outcome(task, fit["all_fits"])]
            for name, fit in task["fits"].items()
        ]
        control = task["one_scale"]
        rows.append(["", f"no fit, output x {control['scale']:g}", "", *outcome(task, control)])
    return Table(["model", "fit", "layers moved, kept", *OUTCOME], rows, labels=2)


def matvecs_table(solver):
    names = [name for name, row in races(solver)[0][2].items() if row["matvecs"]]
    rows = [
        [
            task["name"],
            method,
            *(
                format(n, ".3g" if name == SOLVER else ".0f")
                if (n := found[name]["matvecs_to_equal"])
                else f"over {solver['rival_budget']}"
                for name in names
            ),
        ]
        for task, method, found in races(solver)
    ]
    return Table(["model", "fit", *names], rows, labels=2)


def equal_flops_table(task):
    styles = {
        "matvecs": ".3g",
        "pivots": ".2g",
        "objective": ".6g",
        "gap": ".0e",
        "sum_error": ".0e",
        "support": ".1f",
    }
    rows = [
        [method, name, *(cell(row[figure], style) for figure, style in styles.items()), *outcome(task, row)]
        for method, race in task["races"].items()
        for name, row in race["optimisers"].items()
    ]
    return Table(
        [
            task["name"],
            "optimiser",
            "matvecs",
            "pivots",
            "objective",
            "excess left",
            "sum error",
            "nonzero weights",
            *OUTCOME,
        ],
        rows,
        labels=2,
    )


def solver_details(solver):
    text = next(task for task in solver["tasks"] if task["name"] == "WikiText-2, top-1")
    alternating = solver["alternating"]
    return [
        "## The solver experiment",
        "```\npython benchmarks/solver_experiment.py\n```",
        f"16 frozen experts, one seed ({solver['machine']}). The language model has two layers and is the "
        f"one above, trained for {solver['steps']:,} steps; an eighth of its test text is used. The "
        "classifier is an MLP with one MoE layer, trained on 17,000 CIFAR-100 images, either for 10 epochs, "
        "by when it has overfitted, or to its best epoch. Top-1 models were trained with Switch, and top-2 "
        "models with softmax top-2. Fits use examples that training did not (6,000 images, or 32,768 "
        "tokens), a third set decides whether they are kept, and the test set chooses nothing.",
        "### What a refit does",
        "`fit_router` at its defaults, with every layer's fit in place, also where it was rejected. A layer "
        "moves only if cross-validation finds a clear gain; otherwise its fit is no change. Each model's "
        "last row is a control with no solver: every MoE's output times one number, chosen on the same "
        "examples. It shows how much of a gain is only the calming of an overconfident layer.",
        fits_table(solver),
        f"Refitting by columns every {alternating['refit_every']} steps of training kept "
        f"{sum(alternating['kept'])} of {len(alternating['kept'])} fits, and changed the test loss of the "
        f"top-1 language model by {relative_loss(text, alternating):+.2%}.",
        "### Matvecs to equal objective",
        f"Mean matvecs a problem, in the last layer, until {solver['equal_objective']:g} of the starting "
        "point's excess objective is left. All start at the centre of the simplex. Each rival gets the "
        "largest eigenvalue for free, and the best of 8 or more step sizes in hindsight. The solver's "
        "count includes its certificate. Columns are shown at the least and the greatest ridge that "
        "`fit_router` tries; the greatest makes A nearly a multiple of the identity, where one gradient "
        "step is almost exact. Half of four products is one gradient and the certificate, so no method that "
        "checks its answer can meet the target there.",
        matvecs_table(solver),
        "![Objective against matvecs](solver-race.svg)",
        "### At equal router FLOPs",
        "The rivals stop after as many matvecs as the solver took. DAQP is a dense active-set solver, run "
        "to the end. These are single solves, with no cross-validation and no limit on a group's experts, so "
        "some raise the loss. The other models are in "
        "`benchmarks/results/solver.json`.",
        *(
            equal_flops_table(task)
            for task in solver["tasks"]
            if task["name"].endswith(("top-2, best epoch", "top-2"))
        ),
    ]
