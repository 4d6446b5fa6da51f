"""Whether a throughput is reasonable, what limits it, and what would be faster. See docs/diagnose.md."""
