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
    ratios = [
        (rows[rival]["matvecs_to_equal"] or solver["rival_budget"]) / rows[SOLVER]["matvecs_to_equal"]
        for _, _, rows in races(solver)
    ]
    wins = sum(ratio >= 2 for ratio in ratios)
    capped = any(rows[rival]["matvecs_to_equal"] is None for _, _, rows in races(solver))
    needs = f"{min(ratios):.1f} to {'over ' * capped}{max(ratios):.1f}"
    figure = f"in {wins} of {len(ratios)} cases; it needs {needs} times as many"
    return [f"Equal objective in half the matvecs of {rival}", judged(wins == len(ratios), figure)]


def harm_criterion(solver, stage, name):
    fits = [(task, fit[stage]) for task in solver["tasks"] for fit in task["fits"].values()]
    rises = {figure: [f for _, f in fits if f[f"{figure}_change"] > 0] for figure in ("loss", "error")}
    clear = {
        figure: sum(f[f"{figure}_change"] > 2 * f[f"{figure}_change_se"] for f in found)
        for figure, found in rises.items()
    }
    figure = (
        f"of {len(fits)} fits, loss rose in {len(rises['loss'])} and error in {len(rises['error'])} "
        f"({clear['loss']} and {clear['error']} by over two standard errors); the worst changes were "
        f"{max(relative_loss(*fit) for fit in fits):+.2%} and "
        f"{100 * max(f['error_change'] for _, f in fits):+.2f} points"
    )
    return [name, judged(not any(rises.values()), figure)]


def solver_criteria(solver):
    ours = [rows[SOLVER] for _, _, rows in races(solver)]
    negative, off = (max(row[figure] for row in ours) for figure in ("negative", "sum_error"))
    gains = {
        task["name"]: min(
            relative_loss(task, fit["as_left"])
            for fit in task["fits"].values()
            if fit["as_left"]["active_experts"] <= 2
        )
        for task in solver["tasks"]
        if task["top_k"] == 2
    }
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
        [
            "Some fit lowers loss by 1% with two experts active, against a model trained with two",
            judged(
                min(gains.values()) <= -0.01,
                f"on {sum(gain <= -0.01 for gain in gains.values())} of {len(gains)} models, with "
                + "; ".join(f"{gain:+.2%} ({name})" for name, gain in gains.items()),
            ),
        ],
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
            ["", name, f"{sum(fit['kept'])} of {len(fit['kept'])}", *outcome(task, fit["all_fits"])]
            for name, fit in task["fits"].items()
        ]
    return Table(["model", "fit", "layers kept", *OUTCOME], rows, labels=2)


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
        f"16 frozen experts, one seed ({solver['machine']}). The language model is the one above, "
        f"trained for {solver['steps']} steps, and an "
        "eighth of its test text is used. The classifier is an MLP with one MoE layer, trained on 17,000 "
        "CIFAR-100 images, either for 10 epochs, by when it has overfitted, or to its best epoch. Top-1 "
        "models were trained with Switch, and top-2 models with softmax top-2. Fits use examples that "
        "training did not (6,000 images, or up to 16,384 tokens), a third set decides whether they are "
        "kept, and the test set chooses nothing.",
        "### What a refit does",
        "`fit_router` at its defaults, with every layer's fit in place, also where it was rejected.",
        fits_table(solver),
        f"Refitting by columns every {alternating['refit_every']} steps of training changed the test loss "
        f"of the top-1 language model by {relative_loss(text, alternating):+.2%}.",
        "### Matvecs to equal objective",
        f"Mean matvecs a problem, in the last layer, until {solver['equal_objective']:g} of the starting "
        "point's excess objective is left. All start at the centre of the simplex. Each rival gets the "
        "largest eigenvalue for free, and the best of 8 or more step sizes in hindsight. The solver's "
        "count includes its certificate. Columns are shown at the least and the greatest ridge that "
        "`fit_router` tries; the greatest makes A nearly a multiple of the identity, where one gradient "
        "step is almost exact.",
        matvecs_table(solver),
        "![Objective against matvecs](solver-race.svg)",
        "### At equal router FLOPs",
        "The rivals stop after as many matvecs as the solver took. DAQP is a dense active-set solver, run "
        "to the end. Group mixtures have no limit on experts here. The other models are in "
        "`benchmarks/results/solver.json`.",
        *(
            equal_flops_table(task)
            for task in solver["tasks"]
            if task["name"].endswith(("top-2, best epoch", "top-2"))
        ),
    ]
