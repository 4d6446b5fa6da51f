"""Operators that captured graphs hold in place of ATen's, because those differ by device or cannot be split.

Each is a plain function of tensors that works on any device, on whole tensors and on shards.
"""
