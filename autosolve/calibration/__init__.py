"""Measures hardware and operators, or reads nccl-tests logs, into a cluster file. `target` and `logs` need no torch."""
