"""Hardware in, seconds out. Imports neither torch nor autosolve."""

from costmodels.cluster import Cluster

__all__ = ["Cluster"]
