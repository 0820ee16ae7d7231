"""Client and server together: the order, faults, frameworks, the manual and past releases."""
