"""Compiling loops with numba, with no GIL and a cache on disk, and packing documents for them."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending
from numba.core.caching import FunctionCache

# numba renews a cached loop only when the loop's own file changes, though the loop holds a copy of
# all that it calls. A checksum of this folder in the cache's name covers the callees too.
_SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))

# numba tests each signed index for a negative value. Hot loops index with `at(i)` to skip that.
at: Any = np.uintp
# numba computes with mixed signed and unsigned integers in floats, and compiles a step anew for
# each type of argument. `wide(x)` makes any integer the one signed type.
wide: Any = np.int64
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic

PADDING = bytes(16)  # loops read up to two 64-bit words past a document's end


class _KernelCache(FunctionCache):
    """Before it loads a loop, numba imports all that it could compile, which takes 0.4 s. A kernel
    calls none of that. If the loop is not in the cache, the compiler does the imports itself."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        return super().load_overload(sig, target_context.subtarget(refresh=lambda: None))


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """A loop that Python calls. It allocates nothing, so arrays need no reference counts."""
    function.__qualname__ += f"_{_SOURCES:08x}"
    options: dict[str, Any] = {"nogil": True, "_nrt": False, "no_cfunc_wrapper": True}
    loop: Any = numba.njit(**options)(function)
    with suppress(RuntimeError):  # neither the package's folder nor the user's cache can be written
        loop._cache = _KernelCache(function)
    return loop


def step(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a kernel, compiled into its caller. Python cannot call it."""
    options: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(forceinline=True, **options)(function)


def pack(documents: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """All the bytes in one array, and the len(documents) + 1 offsets between the documents."""
    data = np.frombuffer(b"".join([*documents, PADDING]), np.uint8)
    return data, np.array([0, *map(len, documents)], np.int64).cumsum()


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), ir.IntType(64).as_pointer())


@intrinsic
def load64(typing: Any, array: Any, index: Any) -> Any:
    """The eight bytes that start at `array[index]`, aligned or not."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=1)

    return numba.uint64(array, numba.intp), emit


@intrinsic
def store64(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Overwrite the eight bytes that start at `array[index]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=1)

    return numba.void(array, numba.intp, numba.uint64), emit


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to bring `array[index]` into the processor's cache."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments)
        flags = [ir.IntType(32)(value) for value in (0, 3, 1)]  # to read, to keep, data
        kind = ir.FunctionType(ir.VoidType(), [address.type, *(flag.type for flag in flags)])
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind),
            [address, *flags],
        )

    return numba.void(array, numba.intp), emit


@intrinsic
def claim(typing: Any, array: Any, index: Any) -> Any:
    """Turn a uint64 from 0 into 1. Of all threads that try, one gets True."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, word = _address(context, builder, signature, arguments), ir.IntType(64)
        return builder.extract_value(builder.cmpxchg(address, word(0), word(1), "monotonic"), 1)

    return numba.boolean(array, numba.intp), emit


@intrinsic
def publish(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Store a uint64. A thread that gets it from `observe` also sees all stores made before it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments)
        builder.store_atomic(arguments[2], address, "release", 8)

    return numba.void(array, numba.intp, numba.uint64), emit


@intrinsic
def observe(typing: Any, array: Any, index: Any) -> Any:
    """Load a uint64 that another thread may `publish`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_address(context, builder, signature, arguments), "acquire", 8)

    return numba.uint64(array, numba.intp), emit


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """The place of the lowest 1 in an integer that is not zero."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return numba.int64(numba.int64), emit


@intrinsic
def highest_bit(typing: Any, bits: Any) -> Any:
    """The place of the highest 1 in an integer that is not zero."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.xor(builder.ctlz(arguments[0], ir.IntType(1)(1)), ir.IntType(64)(63))

    return numba.int64(numba.int64), emit
