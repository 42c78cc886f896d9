"""Matrix products that keep their sums in vector registers, and a transpose that does its work there.

BLAS first copies both matrices into its own layout, which on a small network's layers takes about as long
as the arithmetic. numba's loops would keep the sums in memory, so the innermost one is written for LLVM.
"""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils

from sb3_ext.compiled.jit import Indices, Matrix, in_place
from sb3_ext.compiled.lanes import LANES, intrinsic, read, shuffled, splat, write

# A wider tile keeps the multipliers busier, but only AVX-512 has the registers for it.
_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
IS_WIDE = "+avx512f" in (binding.get_host_cpu_features().flatten() if _FEATURES is None else _FEATURES)
HEIGHT, NARROW_HEIGHT = 4, 8 if IS_WIDE else 6
# So many rows of the right matrix are used at a time, which the processor's nearest cache can hold.
DEPTH = 128
# A transpose turns squares that fit in the registers.
SIDE = LANES if IS_WIDE else LANES // 2


def _prefetch(builder: Any, start: Any) -> None:
    """Start to bring this line into the second cache. Any address will do."""
    pointer, flags = builder.bitcast(start, cgutils.voidptr_t), list(map(cgutils.int32_t, (0, 2, 1)))
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, *[cgutils.int32_t] * 3])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), [pointer, *flags])


def _tile_of(height: int, width: int) -> Any:
    """out[r, c] = the sum over k of left.flat[place(r) + place(k)] right[k, c], in a tile of this size.

    Its ``corner`` is the first r, c and k, and it takes up to DEPTH of k. A place is its number times
    ``by_row`` or ``by_inner``, or is looked up if those are arrays. Only the narrowest may overhang a row.
    """
    vector = ir.VectorType(ir.FloatType(), width)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def array(i: int) -> Any:
            return context.make_array(signature.args[i])(context, builder, values[i])

        def place(i: int, number: Any) -> Any:
            if isinstance(signature.args[i], types.Array):
                return builder.load(builder.gep(array(i).data, [number]))
            return builder.mul(values[i], number)

        def least(first: Any, second: Any) -> Any:
            return builder.select(builder.icmp_signed("<", first, second), first, second)

        left, right, out = map(array, range(3))
        top, column, first = cgutils.unpack_tuple(builder, values[5])
        n_rows, n_columns = cgutils.unpack_tuple(builder, out.shape)
        n_left, word = builder.sub(n_columns, column), cgutils.intp_t

        def piece(matrix: Any, row: Any) -> Any:
            return builder.gep(matrix.data, [builder.add(builder.mul(row, n_columns), column)])

        def load(start: Any) -> Any:
            if width == LANES:
                return read(builder, start, n_left, vector(None))
            return builder.load(builder.bitcast(start, vector.as_pointer()), align=4)

        # A tile that overhangs works out the last row more than once.
        rows = [least(builder.add(top, word(r)), builder.sub(n_rows, word(1))) for r in range(height)]
        starts = [builder.gep(left.data, [place(3, row)]) for row in rows]
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
        with builder.if_then(builder.or_(values[6], builder.icmp_signed(">", first, word(0)))):
            for row, total in zip(rows, sums, strict=True):
                builder.store(load(piece(out, row)), total)
        end = least(builder.add(first, word(DEPTH)), builder.extract_value(right.shape, 0))
        with cgutils.for_range(builder, end, start=first) as loop:
            terms, offset = load(piece(right, loop.index)), place(4, loop.index)
            _prefetch(builder, builder.gep(piece(right, loop.index), [word(width)]))  # for the next tiles
            for start, total in zip(starts, sums, strict=True):
                factor = splat(builder, builder.load(builder.gep(start, [offset])), width)
                product = builder.fmul(factor, terms, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for row, total in zip(rows, sums, strict=True):
            start = piece(out, row)
            if width == LANES:
                write(builder, start, n_left, builder.load(total))
            else:
                builder.store(builder.load(total), builder.bitcast(start, vector.as_pointer()), align=4)

    @intrinsic
    def tile(
        typing: Any, left: Any, right: Any, out: Any, by_row: Any, by_inner: Any, corner: Any, adds: Any
    ) -> Any:
        return types.void(left, right, out, by_row, by_inner, corner, types.boolean), generate

    return tile


_narrow, _middling = _tile_of(NARROW_HEIGHT, LANES), _tile_of(HEIGHT, 2 * LANES)
_wide, _flat = _tile_of(HEIGHT, 4 * LANES), _tile_of(1, 4 * LANES)


@in_place
def tiled_product(left: Matrix, right: Matrix, out: Matrix, transposes: bool, adds: bool) -> None:
    """out = left right, or left' right, plus ``out`` if it ``adds``."""
    by_row, by_inner = (1, left.shape[1]) if transposes else (left.shape[1], 1)
    for first in range(0, max(len(right), 1), DEPTH):
        column = 0
        while column < out.shape[1]:
            n_left = out.shape[1] - column
            if n_left >= 4 * LANES and (IS_WIDE or len(out) == 1):
                for i in range(0, len(out), HEIGHT):
                    if IS_WIDE and i + 1 < len(out):
                        _wide(left, right, out, by_row, by_inner, (i, column, first), adds)
                    else:
                        _flat(left, right, out, by_row, by_inner, (i, column, first), adds)
                column += 4 * LANES
            elif n_left >= 2 * LANES and IS_WIDE:
                for i in range(0, len(out), HEIGHT):
                    _middling(left, right, out, by_row, by_inner, (i, column, first), adds)
                column += 2 * LANES
            else:
                for i in range(0, len(out), NARROW_HEIGHT):
                    _narrow(left, right, out, by_row, by_inner, (i, column, first), adds)
                column += LANES


@in_place
def add_gathered_product(source: Matrix, rows: Indices, inners: Indices, right: Matrix, out: Matrix) -> None:
    """out += left right, where left[r, k] = source.flat[rows[r] + inners[k]], without making ``left``."""
    for first in range(0, len(right), DEPTH):
        column = 0
        while column < out.shape[1]:
            n_left = out.shape[1] - column
            if n_left >= 2 * LANES and IS_WIDE:
                for i in range(0, len(out), HEIGHT):
                    _middling(source, right, out, rows, inners, (i, column, first), True)
                column += 2 * LANES
            else:
                for i in range(0, len(out), NARROW_HEIGHT):
                    _narrow(source, right, out, rows, inners, (i, column, first), True)
                column += LANES


@intrinsic
def _turn(typing: Any, source: Any, target: Any, row: Any, column: Any) -> Any:
    """Transpose the square of SIDE x SIDE that has this corner in ``source``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def rows(i: int, top: Any, column: Any) -> list[Any]:
            kind = signature.args[i]
            matrix = context.make_array(kind)(context, builder, values[i])
            corners = ([builder.add(top, top.type(r)), column] for r in range(SIDE))
            starts = (cgutils.get_item_pointer(context, builder, kind, matrix, at) for at in corners)
            return [
                builder.bitcast(start, ir.VectorType(ir.FloatType(), SIDE).as_pointer()) for start in starts
            ]

        vectors = [builder.load(start, align=4) for start in rows(0, *values[2:])]
        for bit in (1 << place for place in range(SIDE.bit_length() - 1)):
            # Each round swaps one bit of a row's number with that of a column's.
            low = [j + (SIDE - bit) * bool(j & bit) for j in range(SIDE)]
            vectors = [
                shuffled(builder, vectors[r & ~bit], vectors[r | bit], [j + (r & bit) for j in low])
                for r in range(SIDE)
            ]
        for vector, start in zip(vectors, rows(1, values[3], values[2]), strict=True):
            builder.store(vector, start, align=4)

    return types.void(source, target, types.intp, types.intp), generate


@in_place
def transpose(source: Matrix, target: Matrix) -> None:
    """target = source'."""
    height, width = source.shape
    if min(height, width) < SIDE:
        for i in range(height):
            for j in range(width):
                target[j, i] = source[i, j]
        return
    for top in range(0, height, LANES):  # so that whole lines of the cache are written at once
        for j in range(0, width, SIDE):
            for i in range(top, min(top + LANES, height), SIDE):  # the last squares overlap their neighbours
                _turn(source, target, min(i, height - SIDE), min(j, width - SIDE))
