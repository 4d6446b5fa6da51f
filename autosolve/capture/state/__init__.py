"""Tracks the Python state that a model's forward reads and writes.

A program stands for one run of the model's Python. It may be reused only while all that this run could read is
unchanged, and what the run wrote has to be written again. `Watcher` finds the code that runs, its `ReadSet` has the
names that code mentions, and a `Snapshot` holds the values that those names lead to.
"""

from autosolve.capture.state.keys import tensor_key, unsized_tensor_key
from autosolve.capture.state.read_set import ReadSet
from autosolve.capture.state.snapshot import QuickCheck, Snapshot, VariableChange
from autosolve.capture.state.variables import assign
from autosolve.capture.state.watcher import Interrupted, Watcher

__all__ = [
    "Interrupted",
    "QuickCheck",
    "ReadSet",
    "Snapshot",
    "VariableChange",
    "Watcher",
    "assign",
    "tensor_key",
    "unsized_tensor_key",
]
