"""What a user asks of `shrink`, and whether a model can take it."""

from dataclasses import dataclass

from quadroute.pretrained.measure.ranks import check_ranks
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.runtime.errors import InputError, check_count


@dataclass(frozen=True)
class Budget:
    experts: int
    top_k: int

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Budget":
        """What the model has now."""
        return cls(checkpoint.num_experts, checkpoint.top_k)


def resolve_budget(
    checkpoint: Checkpoint, experts: int | None, top_k: int | None, ranks: int | None
) -> Budget:
    budget = Budget(
        checkpoint.num_experts if experts is None else experts, checkpoint.top_k if top_k is None else top_k
    )
    if experts is None and top_k is None and ranks is None:
        raise InputError(
            f"give --keep-experts, --top-k or --ranks; {checkpoint.name} has {budget.experts} experts "
            f"a layer and uses {budget.top_k} a token"
        )
    check_count("top-k", budget.top_k, 1, checkpoint.top_k)
    check_count("keep-experts", budget.experts, 1, checkpoint.num_experts)
    counts = checkpoint.expert_counts(budget.top_k)
    if budget.experts not in counts:
        groups, top_groups = checkpoint.family.groups(checkpoint.config)
        nearest = sorted(sorted(counts, key=lambda count: abs(count - budget.experts))[:2])
        grouping = f" from {top_groups} of {groups} equal groups" if groups > 1 else ""
        raise InputError(
            f"{budget.experts} experts cannot supply top-{budget.top_k}{grouping}; "
            f"the nearest counts that can are {' and '.join(map(str, nearest))}"
        )
    if ranks is not None:
        check_ranks(ranks, budget.experts)
    return budget
