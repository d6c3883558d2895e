"""The few processor operations that the kernels need and numba does not offer, asked of LLVM directly."""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16
_INT32 = ir.IntType(32)


def _element(context: Any, builder: Any, kind: Any, array: Any, position: Any) -> Any:
    """The address of `array.flat[position]`, for a contiguous array."""
    return builder.gep(context.make_array(kind)(context, builder, array).data, [position])


def _load_lanes(builder: Any, address: Any, element: Any) -> Any:
    return builder.load(builder.bitcast(address, ir.VectorType(element, LANES).as_pointer()), align=4)


def _repeat(builder: Any, value: Any) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_INT32, LANES)(None))


def _as_bits(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), ir.IntType(64))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@intrinsic
def reaching(_: Any, blocks: Any, block: Any, *edges: Any) -> Any:
    """`reaching(blocks, block, x1, y1, x2, y2)`: a bit for each box of `blocks[block]` that touches the given one.

    `blocks` is a contiguous float32 `[n, 4, LANES]` of x1, y1, x2 and y2, and the edges are float32.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, number = arguments[:2]
        x1, y1, x2, y2 = cgutils.unpack_tuple(builder, arguments[2])
        first = builder.mul(number, number.type(4 * LANES))
        tests = []
        for line, (comparison, edge) in enumerate((("<=", x2), ("<=", y2), (">=", x1), (">=", y1))):
            address = _element(context, builder, blocks, array, builder.add(first, first.type(line * LANES)))
            own = _load_lanes(builder, address, ir.FloatType())
            tests.append(builder.fcmp_ordered(comparison, own, _repeat(builder, edge)))
        return _as_bits(builder, reduce(builder.and_, tests))

    return types.int64(blocks, types.int64, types.StarArgTuple.from_types(edges)), emit


@intrinsic
def first_greatest(_: Any, values: Any, start: Any, n: Any) -> Any:
    """The greatest of the `n` entries of `values` from `start`, and its first place among them.

    `values` is contiguous int32, and must go on for `LANES` entries more.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, first, count = arguments
        lanes = ir.VectorType(_INT32, LANES)
        lowest = lanes([-(2**31)] * LANES)

        def load(offset: Any) -> Any:
            return _load_lanes(builder, _element(context, builder, values, array, builder.add(first, offset)), _INT32)

        # The last run of lanes may be part empty. The others are folded into it, and then searched from the back.
        last = builder.and_(builder.sub(count, count.type(1)), count.type(-LANES))
        n_used = _repeat(builder, builder.trunc(builder.sub(count, last), _INT32))
        tail = builder.select(builder.icmp_signed("<", lanes(list(range(LANES))), n_used), load(last), lowest)
        best = cgutils.alloca_once_value(builder, tail)
        with cgutils.for_range_slice(builder, count.type(0), last, count.type(LANES)) as (offset, _):
            builder.store(_call(builder, f"llvm.smax.v{LANES}i32", lanes, builder.load(best), load(offset)), best)
        greatest = _call(builder, f"llvm.vector.reduce.smax.v{LANES}i32", _INT32, builder.load(best))
        place = cgutils.alloca_once_value(builder, count.type(0))

        def look(run: Any, offset: Any) -> None:
            bits = _as_bits(builder, builder.icmp_signed("==", run, _repeat(builder, greatest)))
            own = builder.add(offset, builder.cttz(bits, ir.IntType(1)(0)))
            builder.store(builder.select(cgutils.is_not_null(builder, bits), own, builder.load(place)), place)

        look(tail, last)
        with cgutils.for_range_slice(builder, count.type(0), last, count.type(LANES)) as (step, _):
            offset = builder.sub(builder.sub(last, step), count.type(LANES))
            look(load(offset), offset)
        return context.make_tuple(builder, signature.return_type, [greatest, builder.load(place)])

    return types.Tuple([types.int32, types.int64])(values, types.int64, types.int64), emit


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The position of the lowest set bit."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


@intrinsic
def prefetch(_: Any, array: Any, position: Any) -> Any:
    """Start loading `array.flat[position]` of a contiguous array into the cache. Any position is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.bitcast(_element(context, builder, array, *arguments), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(3), _INT32(1))  # Read, keep, data.
        return context.get_dummy_value()

    return types.none(array, types.int64), emit
