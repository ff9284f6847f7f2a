"""Plan which ranks hold which experts, and split each batch among the copies."""

from quadroute.placement.copies import plan_copies
from quadroute.placement.inputs import check_sizes
from quadroute.placement.placement import Placement
from quadroute.placement.planning import plan_placement

__all__ = ["Placement", "check_sizes", "plan_copies", "plan_placement"]
