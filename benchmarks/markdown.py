"""Tables for the manual."""

from quadroute.report.table import Table


def markdown_table(table: Table) -> str:
    """The table in Markdown, followed by its caption."""
    rule = ["---" if index < table.labels else "--:" for index in range(len(table.columns))]
    lines = [f"| {' | '.join(row)} |" for row in [table.columns, rule, *table.rows]]
    return "\n".join([*lines, "", table.caption]).rstrip()
