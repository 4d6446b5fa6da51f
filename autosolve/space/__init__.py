"""A graph, its rules, the costs and the pins, to a `Problem` for the solver."""
