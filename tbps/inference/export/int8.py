"""Turns a graph's matrix products into 8-bit ones.

ONNX Runtime's own dynamic quantisation has one scale for a whole batch. A few tokens of a vision transformer have
huge values, which then leave the others almost no levels. So here each token has a scale of its own.
"""

from itertools import count

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_ir.tape import Tape

LARGEST_WEIGHT = 64  # processors without VNNI add two products in 16 bits, and 2 * 255 * 64 just fits


def quantise(model: ir.Model) -> None:
    """Rewrites each product with a constant matrix, in place."""
    builder = _Builder(model.graph)
    for node in list(model.graph):
        x, weight = node.inputs if node.op_type == "MatMul" else (None, None)
        if x is None or weight is None or weight.const_value is None or len(weight.const_value.shape) != 2:
            continue
        builder.tape = Tape()
        product = builder.by_token(x, weight.const_value.numpy())
        ir.convenience.replace_nodes_and_values(model.graph, node, [node], builder.tape.nodes, node.outputs, [product])
    model.graph.opset_imports["com.microsoft"] = 1
    RemoveUnusedNodesPass()(model)


class _Builder:
    """Records on its `tape` the nodes that stand for x @ weights."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.tape, self._numbers = graph, Tape(), count()
        self._quantised: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}  # query, key and value share their input

    def _constant(self, values: object, dtype: type) -> ir.Value:
        constant = self.tape.initializer(
            ir.tensor(np.array(values, dtype, order="C"), name=f"int8_{next(self._numbers)}")
        )
        self.graph.register_initializer(constant)
        return constant

    def by_token(self, x: ir.Value, weights: np.ndarray) -> ir.Value:
        """One scale for each token, and one for each column of the weights."""
        op, step, zero = self.tape.op, self._constant(1 / 127, np.float32), self._constant(128, np.uint8)
        if x not in self._quantised:
            largest = op("ReduceMax", [op("Abs", [x]), self._constant([-1], np.int64)])
            scale = op("Add", [largest, self._constant(1e-12, np.float32)])
            self._quantised[x] = op("QuantizeLinear", [op("Div", [x, scale]), step, zero]), scale
        levels, scale = self._quantised[x]
        steps = np.abs(weights).max(0).clip(1e-12) / LARGEST_WEIGHT
        inputs = [
            levels,
            self._constant((weights / steps).round(), np.int8),
            step,
            self._constant(steps, np.float32),
            zero,
        ]
        return op("Mul", [op("MatMulIntegerToFloat", inputs, domain="com.microsoft"), scale])
