"""Record a function's operators once, and replay them: what CUDA graphs do, for a CPU.

A small model reads one chunk of one document in some 2,000 operators. Most of their time goes to
Python, autograd, views and allocation, and little to arithmetic. In a replay every tensor has a
fixed address, so views and constants cost nothing, and the rest are bare calls on ready arrays. It
needs no compiler, and knows nothing of the network.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from threading import RLock
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

T = TypeVar("T")
Step = Callable[[], object]
Buffers = defaultdict[int, list[Tensor]]  # by their bytes, which are a power of 2

PLAIN_CALLS = 8  # with the same shapes, before they are recorded. That costs about as much.
MOST_RECORDINGS = 256
SHORT_WINDOW = 256
# `sdpa_kernel` sets flags of the whole process. Two that overlap would restore the wrong ones.
ONE_AT_A_TIME = RLock()
MOST_BYTES = 2**27  # of all results in a recording. Larger operators have little overhead to save.
SHAPE_ONLY = {"ones_like", "zeros_like", "new_zeros", "new_full"}  # read no value of a tensor
UFUNCS: dict[str, np.ufunc] = {
    **{"add": np.add, "add_": np.add, "sub": np.subtract, "neg": np.negative},
    **{"mul": np.multiply, "div": np.divide, "tanh": np.tanh},
}


def mapped(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Nested lists and tuples as tuples, with `function` applied to each tensor in them."""
    if isinstance(tree, (list, tuple)):
        return tuple([mapped(function, each) for each in tree])
    return function(tree) if isinstance(tree, Tensor) else tree


def tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, (list, tuple)):
        return [x for each in tree for x in ([each] if isinstance(each, Tensor) else tensors(each))]
    return [tree] if isinstance(tree, Tensor) else []


def address(x: Tensor) -> int:
    """Of its storage, which its views share. An empty one has 0."""
    return x.untyped_storage().data_ptr()


def addresses(tree: Any) -> set[int]:
    return {*map(address, tensors(tree))} - {0}


class Replays:
    """Calls functions, and replays those that keep coming with the same shapes.

    Arguments and results are CPU tensors, hashable values, and sequences of those. A function may
    call autograd. What it reads beside its arguments must stay as it is.
    """

    def __init__(self, window: int) -> None:
        # Over a short window, attention is faster as plain products than as one fused kernel.
        self.attention = [SDPBackend.MATH, *[SDPBackend.FLASH_ATTENTION] * (window > SHORT_WINDOW)]
        self.calls = Counter[Any]()
        self.recorded: dict[Any, Replay | None] = {}  # None where a replay could be wrong or slow
        self.buffers: Buffers = defaultdict(list)  # all replays work in the same ones

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        key = function, mapped(lambda x: (x.shape, x.dtype), arguments)
        if replay := self.recorded.get(key):
            return replay(arguments)
        self.calls[key] += 1
        if self.calls[key] != PLAIN_CALLS + 1 or len(self.recorded) == MOST_RECORDINGS:
            return function(*arguments)
        grad = torch.is_grad_enabled()
        # In inference mode, torch would not break its composite operators down.
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            inputs = mapped(lambda x: x.new_empty(x.shape).copy_(x.detach()), arguments)
            attention = sdpa_kernel(self.attention)
            with ONE_AT_A_TIME, attention, Recorder() as recorder, ValueWatcher(recorder):
                results = function(*inputs)
        self.recorded[key] = None
        if recorder.usable:
            self.recorded[key] = Replay(recorder.calls, inputs, results, self.buffers)
        return results


class Call(NamedTuple):
    operator: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    results: list[Tensor]  # new tensors, or the arguments that it changed
    reads: set[int]  # addresses
    writes: set[int]


class Recorder(TorchDispatchMode):
    """Notes each operator but views, below autograd. It keeps all tensors, so no address recurs."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.made: set[int] = set()
        self.bytes, self.usable = 0, True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        result = operator(*arguments, **keywords)
        if operator.is_view or not self.usable:
            return result
        results, in_place = tensors(result), operator._schema.is_mutable
        reads, writes = addresses([arguments, *keywords.values()]), addresses(results)
        if operator._opname in SHAPE_ONLY:
            reads = set()
        # A value in Python or in a shape would stay as recorded, and a change outside be lost.
        escapes = not results or shapes_may_change(operator, arguments)
        if escapes or (in_place and writes - self.made) or self.bytes > MOST_BYTES:
            self.usable = False
        elif in_place or writes - reads:
            self.calls.append(Call(operator, arguments, keywords, results, reads, writes))
            self.made |= writes
            self.bytes += sum(each.nbytes for each in results)
        return result


def shapes_may_change(operator: Any, arguments: Any) -> bool:
    if operator is torch.ops.aten.index.Tensor:  # which has the first tag only for its masks
        return any(each.dtype in (torch.bool, torch.uint8) for each in tensors(arguments[1]))
    return not {torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}.isdisjoint(operator.tags)


class ValueWatcher(TorchFunctionMode):
    """Python can also read a tensor's values with no operator for `recorder` to see."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr):
            self.recorder.usable = False
        return function(*arguments, **(keywords or {}))


def needed(calls: list[Call], inputs: set[int], outputs: set[int]) -> list[Call]:
    """Constant folding and dead-code elimination: the calls on a path from inputs to outputs."""
    changed = {at for call in calls for at in call.reads & call.writes}  # so each must be made anew
    varying, wanted, kept = inputs | changed, {*outputs}, []
    for call in calls:
        if varying & call.reads:
            varying |= call.writes
    for call in reversed(calls):
        if call.writes & varying & wanted:
            wanted |= call.reads
            kept.append(call)
    return kept[::-1]


class Replay:
    """The needed calls, on buffers that pass from tensor to tensor and so stay in the cache."""

    def __init__(self, calls: list[Call], inputs: Any, results: Any, buffers: Buffers) -> None:
        outputs = addresses(results)
        calls = needed(calls, addresses(inputs), outputs)
        last_use = {at: call for call in calls for at in call.reads | call.writes}
        free: Buffers = defaultdict(list, {size: [*each] for size, each in buffers.items()})
        homes: dict[int, Tensor] = {}  # the buffer of each recorded address. Constants have none.

        def moved(x: Tensor) -> Tensor:
            if (home := homes.get(address(x))) is None:
                return x.detach()
            return home.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())

        def housed(x: Tensor) -> Tensor:
            if address(x) and address(x) not in homes:
                size = 1 << (x.untyped_storage().nbytes() - 1).bit_length()
                if not free[size]:
                    buffers[size].append(torch.empty(size, dtype=torch.uint8))
                    free[size].append(buffers[size][-1])
                homes[address(x)] = free[size].pop()
            return moved(x)

        self.inputs, self.steps = [*map(housed, tensors(inputs))], list[Step]()
        for call in calls:
            keywords = {name: mapped(moved, each) for name, each in call.keywords.items()}
            arguments, outs = mapped(moved, call.arguments), [*map(housed, call.results)]
            self.steps += steps_for(call.operator, arguments, keywords, outs)
            for at in (call.reads | call.writes) - outputs:
                if last_use[at] is call and at in homes:
                    free[len(homes[at])].append(homes[at])
        self.results = mapped(moved, results)

    def __call__(self, arguments: Any) -> Any:
        with torch.inference_mode(), np.errstate(all="ignore"):
            torch._foreach_copy_(self.inputs, tensors(arguments))
            for step in self.steps:
                step()
        return mapped(Tensor.clone, self.results)


def steps_for(operator: Any, arguments: Any, keywords: Any, outs: list[Tensor]) -> list[Step]:
    """Calls that leave the operator's results in `outs`. Any operator will do."""
    dtypes = {each.dtype for each in tensors([arguments, outs])} - {torch.bool, torch.int64}
    usual = dtypes <= {torch.float32} or dtypes == {torch.float64}
    if usual and keywords.keys() <= {"memory_format"}:
        name, out = operator._opname, outs[0]
        if steps := torch_steps(name, out, arguments):
            return steps
        if steps := numpy_steps(name, out.numpy(), mapped(Tensor.numpy, arguments)):
            return steps
    run = partial(operator._op, *arguments, **keywords)
    if operator._schema.is_mutable:
        return [run]
    if len(outs) == 1:
        return [lambda: outs[0].copy_(tensors(run())[0])]  # it may be in a tuple, beside Nones
    return [lambda: torch._foreach_copy_(outs, tensors(run()))]


def torch_steps(name: str, out: Tensor, arguments: Any) -> list[Step]:
    """Frequent operators that can write to `out`. numpy's products would start threads."""
    call: list[Any] = [name, *arguments]
    match call:
        case "bmm" | "baddbmm", *parts if len(out) == 1:  # a batch of one has a slower kernel
            product = torch.mm if name == "bmm" else torch.addmm
            return [partial(product, *(each.squeeze(0) for each in parts), out=out[0])]
        case "mm" | "addmm" | "bmm" | "baddbmm", *parts:
            return [partial(getattr(torch, name), *parts, out=out)]
        case "_safe_softmax", x, axis:  # which gives 0 where a whole row is masked
            softmax, probs = partial(torch._softmax, x, axis, False, out=out), out.numpy()
            return [softmax, partial(np.fmax, probs, 0, out=probs)]
        case "_softmax_backward_data", *parts:
            return [partial(torch._softmax_backward_data, *parts, grad_input=out)]
    return []


def numpy_steps(name: str, out: np.ndarray, arguments: Any) -> list[Step]:
    """Frequent operators for which numpy takes a third of torch's time, on so few numbers."""

    def step(ufunc: np.ufunc, *operands: Any) -> Step:
        arrays = (x if isinstance(x, np.ndarray) else np.array(x, out.dtype) for x in operands)
        # A keyword takes time, but this one ufunc asks for it.
        return (
            partial(ufunc, *arrays, out=out)
            if ufunc is np.maximum
            else partial(ufunc, *arrays, out)
        )

    call: list[Any] = [name, *arguments]
    match call:
        case _, *operands if name in UFUNCS and len(operands) == UFUNCS[name].nin:
            return [step(UFUNCS[name], *operands)]
        case ("clone", x) | ("pow", x, int(1) | float(1)):
            return [partial(np.copyto, out, x)]
        case "pow", x, int(2) | float(2):
            return [step(np.square, x)]
        case "pow", x, int(3) | float(3):
            return [step(np.square, x), step(np.multiply, out, x)]
        case "rsqrt", x:
            return [step(np.sqrt, x), step(np.reciprocal, out)]
        case "sigmoid", x:
            odds = step(np.negative, x), step(np.exp, out)
            return [*odds, step(np.add, out, 1), step(np.reciprocal, out)]
        case "sigmoid_backward", grad, y:
            slopes = step(np.subtract, 1, y), step(np.multiply, out, y)
            return [*slopes, step(np.multiply, out, grad)]
        case "slice_backward", grad, _, axis, *bounds:
            part = out.swapaxes(axis, 0)[slice(*bounds)].swapaxes(axis, 0)
            return [partial(out.fill, 0), partial(np.copyto, part, grad)]
        case "leaky_relu", x, slope if 0 < slope <= 1:
            return [step(np.multiply, x, slope), step(np.maximum, x, out)]
        case "leaky_relu_backward", grad, x, slope, _ if 0 <= slope <= 1:
            slopes = step(np.greater, x, 0), step(np.maximum, out, slope)
            return [*slopes, step(np.multiply, out, grad)]
        case "clamp", x, float(least):
            return [step(np.maximum, x, least)]
        case "ge", x, float(least):
            return [partial(np.greater_equal, x, least, out=out)]
        case "where", mask, x, y:
            return [partial(np.copyto, out, y), partial(np.copyto, out, x, where=mask)]
        case "sum" | "mean", x, [_, *_] as axes, *keep if x.ndim and x.dtype == out.dtype:
            total = partial(np.add.reduce, x, axes, None, out, *keep)
            return [total] if name == "sum" else [total, step(np.divide, out, x.size // out.size)]
        case "cat", parts, *axis if all(part.ndim == out.ndim for part in parts):
            return [partial(np.concatenate, parts, *(axis or [0]), out=out)]
        case "stack", parts, axis:
            places = np.moveaxis(out, axis, 0)
            return [partial(np.copyto, places[i, ...], x) for i, x in enumerate(parts)]
        case "embedding", table, rows:
            return [partial(table.take, rows, 0, out)]
    return []
