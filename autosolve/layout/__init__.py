"""Layouts of a tensor on a mesh, and the cheapest route between two of them."""
