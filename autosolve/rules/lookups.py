"""Operators that pick elements by index."""

import math
from collections.abc import Mapping

from autosolve.capture import Call
from autosolve.primitives import vocabulary
from autosolve.rules.notation import by_name, from_text
from autosolve.rules.rule import Rule, dims
from autosolve.rules.table import rule_for
from costmodels.kernels import Stream


@rule_for(vocabulary.embedding)
def embedding(call: Call) -> Rule:
    def kernel(sizes: Mapping[str, int]) -> Stream:
        # Only the rows that are picked are read; a shard of the vocabulary then zeroes those of the others.
        passes = 2 if sizes["v"] == call.arguments["total"] else 4
        return Stream(
            passes * math.prod(size for name, size in sizes.items() if name != "v") * call.inputs[0].dtype.itemsize
        )

    return from_text(call, "v d, ... -> ... d", offsets={"first": "v"}, kernel=kernel)


@rule_for(vocabulary.embedding_backward)
def embedding_backward(call: Call) -> Rule:
    counted = dims(len(call.inputs[1].shape), "...") if call.arguments["by_frequency"] else ()
    return from_text(call, "... d, ... -> v d", offsets={"first": "v"}, lengths={"count": "v"}, whole=counted)


@rule_for(vocabulary.softmax_terms, vocabulary.softmax_terms_backward)
def softmax_terms(call: Call) -> Rule:
    operands = dict.fromkeys(call.arguments, "...") | {"logits": "... v", "smoothing": "v"}
    results = ["..."] * 3 if call.target is vocabulary.softmax_terms else ["... v"]
    logits = call.operand("logits")
    assert logits is not None

    def kernel(sizes: Mapping[str, int]) -> Stream:
        # Subtract and exponentiate, each reading and writing; then sum, or scale.
        return Stream((5 if len(results) == 3 else 6) * math.prod(sizes.values()) * logits.dtype.itemsize)

    def scratch(sizes: Mapping[str, int], on_cpu: bool) -> tuple[int, int]:
        return 0, math.prod(sizes.values()) * logits.dtype.itemsize * (len(results) == 3)

    return by_name(call, operands, results, offsets={"first": "v"}, kernel=kernel, scratch=scratch)
