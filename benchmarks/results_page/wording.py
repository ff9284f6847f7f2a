"""How the page words a verdict."""


def judged(met, figure):
    return f"{'met' if met else '**not met**'}: {figure}"


def if_run(check, *arguments):
    """The check's verdict, unless a run that it needs is missing."""
    try:
        return check(*arguments)
    except KeyError:
        return "not run"
