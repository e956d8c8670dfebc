"""Explicit SIMD operations on unsigned integers, for the kernel that resizes frames.

Inside a kernel, these functions compile to LLVM's portable vector instructions, so a vector stays
in registers. Their Python bodies define what they compute, and run when the JIT is disabled.
`offset` is an index into the flattened, C-contiguous `array`.

This is the only file that uses Numba's internals, and the reason why Numba's version has an upper
bound. docs/performance.md gives the speed-up.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray


def broadcast_scalar(value: np.number, lane_count: int) -> NDArray:
    """Return a vector with `value` in each lane. `lane_count` must be a compile-time constant."""
    return np.full(lane_count, value)


def add_scaled(vector: NDArray, weight: np.number, array: NDArray, offset: int) -> NDArray:
    """Return `vector` + `weight` × the elements of `array` from `offset` on.

    `weight` has the type of the vector's lanes. The type of `array` may be narrower.
    """
    return vector + weight * array.reshape(-1)[offset : offset + len(vector)].astype(vector.dtype)


def store_vector(vector: NDArray, array: NDArray, offset: int) -> None:
    """Write `vector` into `array` at `offset`."""
    array.reshape(-1)[offset : offset + len(vector)] = vector


def store_interleaved(vectors: tuple[NDArray, ...], array: NDArray, offset: int) -> None:
    """Write the high bytes of four uint16 vectors a, b, c, d in the order a0 b0 c0 d0 a1 b1 ..."""
    high_bytes = np.column_stack(vectors).ravel() >> 8
    array.reshape(-1)[offset : offset + len(high_bytes)] = high_bytes


def prefetch(array: NDArray, offset: int) -> None:
    """Hint that the element at `offset` will be read soon. `offset` may be out of bounds."""


class _VectorType(types.Type):
    """The Numba type of a vector."""

    def __init__(self, dtype: types.Number, lane_count: int) -> None:
        self.dtype, self.lane_count = dtype, lane_count
        super().__init__(f"vector({dtype}, {lane_count})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Represents a `_VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        lane_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(lane_type, vector_type.lane_count))


# Type inference: each inner lambda maps a function's argument types to its return type.
@type_callable(broadcast_scalar)
def _infer_broadcast_type(_: Any) -> Any:
    return lambda value, count: (
        _VectorType(value, count.literal_value) if isinstance(count, types.Literal) else None
    )


type_callable(add_scaled)(lambda _: lambda vector, weight, array, offset: vector)
type_callable(store_vector)(lambda _: lambda vector, array, offset: types.void)
type_callable(store_interleaved)(lambda _: lambda vectors, array, offset: types.void)
type_callable(prefetch)(lambda _: lambda array, offset: types.void)


def _emit_shuffle(builder: Any, first: ir.Value, second: ir.Value, order: NDArray) -> ir.Value:
    """Return the lanes at the indices `order` in the concatenation of `first` and `second`."""
    indices = ir.VectorType(ir.IntType(32), len(order))(order.tolist())
    return builder.shuffle_vector(first, second, indices)


def _emit_broadcast(builder: Any, value: ir.Value, lane_count: int) -> ir.Value:
    zeros = ir.VectorType(value.type, lane_count)(None)
    in_first_lane = builder.insert_element(zeros, value, ir.IntType(32)(0))
    return _emit_shuffle(builder, in_first_lane, zeros, np.zeros(lane_count, int))


def _emit_pointer(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
    """Return a pointer to a vector in memory, for a function of (vector, ..., array, offset)."""
    array_type, lane_count, offset = signature.args[-2], args[0].type.count, args[-1]
    array = context.make_array(array_type)(context, builder, args[-2])
    if context.enable_boundscheck:
        for index in (offset, builder.add(offset, offset.type(lane_count - 1))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    vector_type = ir.VectorType(context.get_value_type(array_type.dtype), lane_count)
    return builder.bitcast(builder.gep(array.data, [offset]), vector_type.as_pointer())


@lower_builtin(broadcast_scalar, types.Number, types.Integer)
def _lower_broadcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return _emit_broadcast(builder, args[0], signature.return_type.lane_count)


@lower_builtin(add_scaled, _VectorType, types.Number, types.Array, types.Integer)
def _lower_add_scaled(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    vector, weights = args[0], _emit_broadcast(builder, args[1], signature.return_type.lane_count)
    values = builder.load(_emit_pointer(context, builder, signature, args), align=1)
    return builder.add(vector, builder.mul(weights, builder.zext(values, vector.type)))


@lower_builtin(store_vector, _VectorType, types.Array, types.Integer)
def _lower_store(context: Any, builder: Any, signature: Any, args: Any) -> None:
    builder.store(args[0], _emit_pointer(context, builder, signature, args), align=1)


@lower_builtin(store_interleaved, types.UniTuple, types.Array, types.Integer)
def _lower_interleave(context: Any, builder: Any, signature: Any, args: Any) -> None:
    lane_count = signature.args[0].dtype.lane_count
    shift = _emit_broadcast(builder, ir.IntType(16)(8), lane_count)
    a, b, c, d = (
        builder.trunc(builder.lshr(vector, shift), ir.VectorType(ir.IntType(8), lane_count))
        for vector in cgutils.unpack_tuple(builder, args[0])
    )
    in_order = np.arange(2 * lane_count)
    halves = _emit_shuffle(builder, a, b, in_order), _emit_shuffle(builder, c, d, in_order)
    order = np.arange(4 * lane_count).reshape(4, lane_count).T.ravel()
    _lower_store(context, builder, signature, (_emit_shuffle(builder, *halves, order), *args[1:]))


@lower_builtin(prefetch, types.Array, types.Integer)
def _lower_prefetch(context: Any, builder: Any, signature: Any, args: Any) -> None:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    address = builder.gep(data, [args[1]])
    hints = [ir.IntType(32)(value) for value in (0, 3, 1)]  # for reading, into L1, as data
    function_type = ir.FunctionType(ir.VoidType(), [address.type, *(hint.type for hint in hints)])
    intrinsic = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
    builder.call(intrinsic, [address, *hints])
