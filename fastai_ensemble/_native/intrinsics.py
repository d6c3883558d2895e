"""The few processor operations that the kernels need and numba does not offer, asked of LLVM directly."""

from collections.abc import Callable
from functools import reduce

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

LANES = 16
_BYTES_AHEAD = 4096
_INT32 = ir.IntType(32)
Typed = tuple[Signature, Callable[[BaseContext, ir.IRBuilder, Signature, list[ir.Value]], ir.Value]]
"""What an intrinsic gives numba: its signature for the types at hand, and the function that emits its code."""


def _element(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Array, array: ir.Value, position: ir.Value
) -> ir.Value:
    """The address of `array.flat[position]`, for a contiguous array."""
    return builder.gep(context.make_array(kind)(context, builder, array).data, [position])


def _load_lanes(builder: ir.IRBuilder, address: ir.Value, element: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(address, ir.VectorType(element, LANES).as_pointer()), align=4)


def _repeat(builder: ir.IRBuilder, value: ir.Value, width: int = LANES) -> ir.Value:
    single = builder.insert_element(ir.VectorType(value.type, width)(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_INT32, width)(None))


def _as_bits(builder: ir.IRBuilder, flags: ir.Value) -> ir.Value:
    return builder.zext(builder.bitcast(flags, ir.IntType(flags.type.count)), ir.IntType(64))


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    address = builder.bitcast(address, cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(3), _INT32(1))  # Read, keep, data.


@intrinsic
def reaching(_: Context, blocks: types.Type, block: types.Type, *edges: types.Type) -> Typed:
    """`reaching(blocks, block, x1, y1, x2, y2)`: a bit for each box of `blocks[block]` that touches the given one.

    `blocks` is a contiguous float32 `[n, 4, LANES]` of x1, y1, x2 and y2, and the edges are float32.
    """

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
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


def _shuffle(builder: ir.IRBuilder, one: ir.Value, other: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(one, other, ir.VectorType(_INT32, len(lanes))(lanes))


def _reduce_four(
    builder: ir.IRBuilder, combine: Callable[[ir.Value, ir.Value], ir.Value], vectors: list[ir.Value]
) -> ir.Value:
    """Reduce each of four vectors of 8 lanes with `combine`. Lanes `i` and `4 + i` hold the result of vector `i`."""

    def fold(one: ir.Value, other: ir.Value, lanes: list[int]) -> ir.Value:
        return combine(*(_shuffle(builder, one, other, [lane + shift for lane in lanes]) for shift in (0, 2)))

    pairs = [fold(one, other, [0, 8, 1, 9, 4, 12, 5, 13]) for one, other in (vectors[:2], vectors[2:])]
    halves = fold(pairs[0], pairs[1], [0, 1, 8, 9, 4, 5, 12, 13])
    return combine(halves, _shuffle(builder, halves, halves, [4, 5, 6, 7, 0, 1, 2, 3]))


@intrinsic
def argmax_of_four(
    _: Context,
    bits: types.Type,
    start: types.Type,
    n: types.Type,
    infinity: types.Type,
    places: types.Type,
    position: types.Type,
) -> Typed:
    """Write to `places[position:]` the first place of the greatest in each of four runs of `n` floats.

    The runs follow one another from `bits[start]`, and `bits` must go on for 8 entries more. It holds floats of 16
    or 32 bits as integers, and `infinity` is theirs. Returns False, with `places` unusable, if there may be a NaN.
    """

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        array, first, count, limit, output, slot = arguments
        width = bits.dtype.bitwidth
        integers, floats = ir.VectorType(_INT32, 8), ir.VectorType(ir.FloatType(), 8)
        flags = cgutils.alloca_once_value(builder, floats([-0.0] * 8))  # A sum that any NaN spoils.

        def load(offset: ir.Value) -> list[ir.Value]:
            """Eight floats of each run."""
            runs, ahead = [], builder.add(first, builder.mul(offset, count.type(4)))
            for line in range(_BYTES_AHEAD * 8 // width, _BYTES_AHEAD * 8 // width + 32, 512 // width):
                _prefetch(builder, _element(context, builder, bits, array, builder.add(ahead, count.type(line))))
            for run in range(4):
                place = builder.add(builder.add(first, offset), builder.mul(count, count.type(run)))
                address = _element(context, builder, bits, array, place)
                kind = ir.VectorType(ir.IntType(width), 8)
                runs.append(builder.load(builder.bitcast(address, kind.as_pointer()), align=2))
            if width == 32:
                runs = [builder.bitcast(run, floats) for run in runs]
                terms = builder.fadd(builder.fadd(*runs[:2]), builder.fadd(*runs[2:]))
            else:
                runs = [builder.zext(run, integers) for run in runs]
                sizes = [builder.and_(run, integers([0x7FFF] * 8)) for run in runs]
                largest = reduce(lambda one, other: _call(builder, "llvm.smax.v8i32", integers, one, other), sizes)
                is_nan = builder.icmp_signed(">", largest, _repeat(builder, limit, 8))
                terms = builder.bitcast(builder.sext(is_nan, integers), floats)
                # In the high half of a float32, the bits of either 16-bit float keep their order.
                runs = [builder.bitcast(builder.shl(run, integers([16] * 8)), floats) for run in runs]
            builder.store(builder.fadd(builder.load(flags), terms), flags)
            return runs

        def indices(offset: ir.Value) -> ir.Value:
            return builder.add(_repeat(builder, builder.trunc(offset, _INT32), 8), integers(list(range(8))))

        def greater(one: ir.Value, other: ir.Value) -> ir.Value:
            return builder.select(builder.fcmp_ordered(">", one, other), one, other)

        def lesser(one: ir.Value, other: ir.Value) -> ir.Value:
            return builder.select(builder.icmp_unsigned("<", one, other), one, other)

        # Each lane keeps its greatest, from the back so that the first of equals stays. The last vector may be short.
        last = builder.and_(builder.sub(count, count.type(1)), count.type(-8))
        is_used = builder.icmp_signed("<", indices(last), _repeat(builder, builder.trunc(count, _INT32), 8))
        tails = [builder.select(is_used, run, floats([float("-inf")] * 8)) for run in load(last)]
        tops = [cgutils.alloca_once_value(builder, tail) for tail in tails]
        winners = [cgutils.alloca_once_value(builder, indices(last)) for _ in tails]
        with cgutils.for_range_slice(builder, count.type(8), count, count.type(8)) as (step, _):
            offset = builder.sub(last, step)
            for run, top, winner in zip(load(offset), tops, winners):
                wins = builder.fcmp_ordered(">=", run, builder.load(top))
                builder.store(builder.select(wins, indices(offset), builder.load(winner)), winner)
                builder.store(greater(run, builder.load(top)), top)

        tops = [builder.load(top) for top in tops]
        greatest, candidates = _reduce_four(builder, greater, tops), []
        for run, (top, winner) in enumerate(zip(tops, winners)):
            loses = builder.fcmp_ordered("<", top, _shuffle(builder, greatest, greatest, [run] * 4 + [4 + run] * 4))
            candidates.append(builder.or_(builder.load(winner), builder.sext(loses, integers)))
        found = _reduce_four(builder, lesser, candidates)
        found, address = _shuffle(builder, found, found, [0, 1, 2, 3]), _element(context, builder, places, output, slot)
        builder.store(found, builder.bitcast(address, found.type.as_pointer()), align=4)
        total = builder.load(flags)
        return cgutils.is_null(builder, _as_bits(builder, builder.fcmp_unordered("uno", total, total)))

    return types.boolean(bits, types.int64, types.int64, types.int32, places, types.int64), emit


@intrinsic
def as_ordered(_: Context, bits: types.Type) -> Typed:
    """A float32 that orders as the float of 16 or 32 `bits` does, unless that is NaN."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        wide = builder.shl(builder.zext(arguments[0], _INT32), _INT32(32 - bits.bitwidth))
        return builder.bitcast(wide, ir.FloatType())

    return types.float32(bits), emit


@intrinsic
def larger(_: Context, one: types.Type, other: types.Type) -> Typed:
    """`max` of two float32. `a[i] = max(a[i], b)` is compiled to a masked store, which AMD's AVX2 does slowly."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        return _call(builder, "llvm.maxnum.f32", ir.FloatType(), *arguments)

    return types.float32(types.float32, types.float32), emit


@intrinsic
def lowest_bit(_: Context, bits: types.Type) -> Typed:
    """The position of the lowest set bit."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


@intrinsic
def prefetch(_: Context, array: types.Type, position: types.Type) -> Typed:
    """Start loading `array.flat[position]` of a contiguous array into the cache. Any position is safe."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: list[ir.Value]) -> ir.Value:
        _prefetch(builder, _element(context, builder, array, *arguments))
        return context.get_dummy_value()

    return types.none(array, types.int64), emit
