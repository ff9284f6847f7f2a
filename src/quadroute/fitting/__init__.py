"""Freeze the experts, score them by loss, and solve for a new router."""

from quadroute.fitting.fit import LayerFit, RouterFit, fit_router
from quadroute.fitting.routers import load_fitted

__all__ = ["LayerFit", "RouterFit", "fit_router", "load_fitted"]
