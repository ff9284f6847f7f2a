"""Recorded loads in, plans out. Each engine's formats are in the module of its name."""

from quadroute.placement.files.loads import Recording, read_loads
from quadroute.placement.files.plans import ENGINES, check_engine, read_plan, write_plan

__all__ = ["ENGINES", "Recording", "check_engine", "read_loads", "read_plan", "write_plan"]
