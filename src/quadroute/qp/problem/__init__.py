"""What is to be solved: the checked arguments, the typed problem, and its matrices and faces."""
