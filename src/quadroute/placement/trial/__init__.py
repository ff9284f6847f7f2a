"""Try a plan on loads that it did not see, beside EPLB's."""
