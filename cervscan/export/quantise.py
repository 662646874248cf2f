"""Turning a float ONNX graph into INT8, from the ranges that its model carries."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

# Without VNNI, x86 adds two uint8 × int8 products in an int16. 2 × 255 × 64 still fits.
_LARGEST_WEIGHT = 64
_GROUPED_PIXELS = 4  # the fast integer kernel needs a multiple of four channels
_MOVES = ("Concat", "MaxPool", "Resize")

Range = tuple[float, float]


def quantise(model: onnx.ModelProto, ranges: Mapping[str, Sequence[float]]) -> None:
    """Put the convolutions, and what joins them, between quantise and dequantise nodes.

    ONNX Runtime fuses those into integer kernels. The heads' last layers stay in float, so that
    scores are not rounded into ties.
    """
    graph = model.graph
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    rectified = _absorb_relus(graph, convolutions)
    tensor_ranges: dict[str, Range] = {}
    for node in convolutions:
        low_in, high_in, low_out, high_out = ranges[node.input[1].removesuffix(".weight")]
        tensor_ranges.setdefault(node.input[0], (low_in, high_in))
        tensor_ranges[node.output[0]] = (
            0 if node.output[0] in rectified else low_out,
            high_out,
        )
    _spread(graph, tensor_ranges)

    builder = _Builder(graph)
    shapes = {
        each.name: [side.dim_value for side in each.type.tensor_type.shape.dim]
        for each in graph.value_info
    }
    stem, pixels = convolutions[0], convolutions[0].input[0]
    tensor_ranges[pixels] = (-1, 0)  # the window's own bytes, with white as the zero point
    for node in graph.node:
        name = node.output[0]
        if name == pixels:
            stored = builder.channels_first(graph.input[0].name, [0, 0, -1, 3 * _GROUPED_PIXELS])
        elif name not in tensor_ranges:
            if node.op_type == "Add" and name in graph.node[-1].input:
                node.input[1] = builder.expand(node.input[1], shapes[name][1:])
            builder.nodes.append(node)
            continue
        elif node.op_type == "Resize":
            stored = builder.double(builder.stored[node.input[0]], shapes[node.input[0]][2])
        else:
            if node is stem:
                builder.group_columns(node)
            if node in convolutions:
                builder.quantise_weights(node, _scale(tensor_ranges[node.input[0]]))
            node.output[0] = f"{name}.float"
            builder.nodes.append(node)
            grid = builder.grid(name, tensor_ranges[name])
            stored = builder.add("QuantizeLinear", [node.output[0], *grid])
            # A float operator's result is turned channels last at once, to be pooled and doubled.
            if node is stem or node.op_type == "Relu":
                stored = builder.channels_last(stored)
                stored = builder.channels_first(stored, [0, 0, shapes[name][3], -1])
        builder.stored[name] = stored
        builder.add("DequantizeLinear", [stored, *builder.grid(name, tensor_ranges[name])], name)
    builder.finish()


def _absorb_relus(graph: onnx.GraphProto, convolutions: list[onnx.NodeProto]) -> set[str]:
    """Remove ReLUs and return their outputs. Quantising to a range from zero does the same."""
    producers = {node.output[0]: node for node in convolutions}
    relus = [node for node in graph.node if node.op_type == "Relu" and node.input[0] in producers]
    for relu in relus:
        producers[relu.input[0]].output[0] = relu.output[0]
        graph.node.remove(relu)
    return {relu.output[0] for relu in relus}


def _spread(graph: onnx.GraphProto, ranges: dict[str, Range]) -> None:
    """Give one range to tensors joined by concatenation, pooling or resizing.

    Those operators can then copy bytes without requantising them.
    """
    groups: list[set[str]] = []
    for node in reversed(graph.node):
        if node.op_type in _MOVES and node.output[0] in set(ranges).union(*groups):
            names = {node.output[0], *(node.input if node.op_type == "Concat" else node.input[:1])}
            joined = names.union(*(group for group in groups if group & names))
            groups = [group for group in groups if not group & names] + [joined]
    for group in groups:
        lows, highs = zip(*(ranges[name] for name in group if name in ranges), strict=True)
        ranges |= dict.fromkeys(group, (min(lows), max(highs)))


def _scale(values: Range) -> np.float32:
    return np.float32(max(max(values[1], 0) - min(values[0], 0), 1e-3) / 255)


def _round_kernels(weight: np.ndarray) -> np.ndarray:
    """Round so that each kernel, and each output channel, keeps its sum.

    Inputs are smooth and not negative, so errors that cancel in a sum mostly cancel in the output.
    """
    kernels = weight.astype(float).reshape(*weight.shape[:2], -1)
    kernels = kernels.clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
    sums = _apportion(kernels.sum(2), kernels.sum((1, 2)).round())
    return _apportion(kernels, sums).reshape(weight.shape).astype(np.int8)


def _apportion(values: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Round each row to its total, raising the values with the largest remainders."""
    low = np.floor(values)
    ranks = (low - values).argsort().argsort()
    return np.asarray(low + (ranks < (totals - low.sum(-1))[..., None]))


class _Builder:
    """Collects a graph's new nodes and constants."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._constants = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer
        }
        self.nodes: list[onnx.NodeProto] = []
        self.stored: dict[str, str] = {}  # the uint8 tensor behind each float one

    def add(self, operator: str, inputs: list[str], output: str = "", **attributes: object) -> str:
        """Add a node, and return the name of its output."""
        output = output or f"{operator}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))  # type: ignore[arg-type]
        return output

    def grid(self, name: str, values: Range) -> list[str]:
        """Return the names of a uint8 tensor's scale and zero point."""
        scale = _scale(values)
        zero = np.uint8(round(-min(values[0], 0) / scale))
        return self._store(name, scale=np.array(scale), zero=np.array(zero))

    def channels_last(self, name: str) -> str:
        """Return a tensor as the integer kernels store it, so that ONNX Runtime moves no byte."""
        return self.add("Transpose", [name], perm=[0, 2, 3, 1])

    def channels_first(self, name: str, shape: list[int]) -> str:
        """Reshape a tensor, and undo `channels_last`. A side of 0 stays as it is."""
        reshaped = self.add("Reshape", [name, *self._store(name, shape=np.array(shape))])
        return self.add("Transpose", [reshaped], perm=[0, 3, 1, 2])

    def double(self, name: str, side: int) -> str:
        """Repeat each column and row. Gather copies whole pixels, where Resize copies each byte."""
        name, twice = self.channels_last(name), self._store(name, twice=np.arange(2 * side) // 2)
        for axis in (2, 1):
            name = self.add("Gather", [name, *twice], axis=axis)
        return self.channels_first(name, [0, 0, 2 * side, -1])

    def expand(self, bias: str, shape: list[int]) -> str:
        """Repeat a head's bias for every anchor, as ONNX Runtime adds short rows slowly."""
        return self.add("Expand", [bias, *self._store(bias, shape=np.array(shape))])

    def group_columns(self, stem: onnx.NodeProto) -> None:
        """Make the stem read several pixels as one, and write their outputs side by side."""
        weight, bias = (self._constants[name] for name in stem.input[1:])
        side, group = weight.shape[3], _GROUPED_PIXELS // weight.shape[3]
        rows = weight.transpose(2, 0, 3, 1).reshape(side, -1, 3 * side)  # row, output, input
        wide = np.stack([np.kron(np.eye(group, dtype=np.float32), row) for row in rows], 2)
        stem.input[1:] = self._store(stem.name, weight=wide[..., None], bias=np.tile(bias, group))
        del stem.attribute[:]
        stem.attribute.append(helper.make_attribute("strides", [side, 1]))

    def quantise_weights(self, node: onnx.NodeProto, input_scale: np.float32) -> None:
        """Give a convolution int8 weights with a scale per output channel, and an int32 bias."""
        weight = self._constants[node.input[1]]
        scales = np.maximum(np.abs(weight).max((1, 2, 3)), 1e-3) / _LARGEST_WEIGHT
        wholes = [(_round_kernels(weight / scales[:, None, None, None]), scales)]
        for bias in node.input[2:]:
            steps = scales * input_scale
            wholes.append(((self._constants[bias] / steps).round().astype(np.int32), steps))
        for index, (whole, steps) in enumerate(wholes, 1):
            node.input[index] = name = f"{node.output[0]}.input{index}"
            parts = self._store(
                name, whole=whole, scale=steps, zero=np.zeros_like(steps, whole.dtype)
            )
            self.add("DequantizeLinear", parts, name, axis=0)

    def finish(self) -> None:
        """Replace the graph's content with what its output now needs."""
        graph, needed, nodes = self._graph, {self._graph.output[0].name}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
        del graph.node[:], graph.initializer[:], graph.value_info[:]
        graph.node.extend(reversed(nodes))
        graph.initializer.extend(
            numpy_helper.from_array(v, k) for k, v in self._constants.items() if k in needed
        )

    def _store(self, prefix: str, **arrays: np.ndarray) -> list[str]:
        named = {f"{prefix}.{key}": array for key, array in arrays.items()}
        self._constants |= named
        return list(named)
