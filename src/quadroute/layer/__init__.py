"""The mixture-of-experts layer: experts, dispatch and expert parallelism."""
