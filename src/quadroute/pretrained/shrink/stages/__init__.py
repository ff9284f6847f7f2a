"""The stages of `shrink`, one a file. `Selection` comes first; a new repair joins the row below."""

from quadroute.pretrained.shrink.stages.base import Stage
from quadroute.pretrained.shrink.stages.expert_scales import ExpertWeights
from quadroute.pretrained.shrink.stages.refit import Refit
from quadroute.pretrained.shrink.stages.router_rows import RouterRows
from quadroute.pretrained.shrink.stages.selection import Selection

# Tried in this order, and each kept only if the whole model gains by it.
REPAIRS: tuple[type[Stage], ...] = (ExpertWeights, RouterRows, Refit)
TITLES = {Selection.name: Selection.title} | {stage.name: stage.title for stage in REPAIRS}
