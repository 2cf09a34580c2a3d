"""A stand-in for torch_npu that computes: `npu:0` is the CPU, held to what the vendor's documents allow.

Its graphs replay the recorded operators on the recorded memory, and run no Python. At exit it writes how they were
used to the file that NPU_RECORD names. It changes torch for good, so it belongs in a process of its own.
"""

import atexit
import json
import os
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)
# Each of these needs a value on the host, or brings one from there.
HOST_METHODS = ("cpu", "numpy", "item", "tolist")
HOST_OPERATORS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh")
PRODUCTS = (torch.conv1d, torch.conv_transpose1d, functional.linear)

NIBBLES = torch.arange(0, 32, 4, dtype=torch.int32)

thread = threading.local()
record = Counter()
pinned = set()  # addresses
pools = {}  # the result of each graph in a pool, by the pool


def require(condition, rule):
    if not condition:
        raise RuntimeError(f"the NPU refuses this: {rule}")


def is_npu(value):
    return isinstance(value, torch.device | str) and str(value).startswith("npu")


def is_past_start_up():
    """Until then, each graph has been replayed once, for its check."""
    return thread.replays > thread.graphs


def check_attention(query, key, value, attn_mask=None, is_causal=False):
    """The conditions of the fused operator."""
    require(query.dtype in HALVES and query.dtype == key.dtype == value.dtype, "attention takes one 16-bit type")
    require(query.dim() == 4, "attention takes [batch, heads, positions, size]")
    require(not is_causal or query.shape[2] == key.shape[2], "is_causal aligns to the first key")
    if attn_mask is not None:
        require(attn_mask.dtype in (torch.bool, query.dtype), "a mask is boolean, or of the query's type")
        if attn_mask.dtype != torch.bool:  # torch_npu silently takes a slower path
            record[f"unfused attention on {threading.current_thread().name}"] += 1
        require(attn_mask.shape[-2] == query.shape[2], "a mask must have a row for each query")
        require(attn_mask.dim() in (2, 4), "a mask has two axes or four")


class Device(TorchFunctionMode):
    """Stays on for the life of each thread that has been bound to the NPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        capturing = getattr(thread, "capturing", False)
        require(not (capturing and function.__name__ in HOST_METHODS), "a read on the host under capture")
        if function is functional.scaled_dot_product_attention:
            check_attention(*args, **kwargs)
        if function is functional.gelu:
            kwargs = {"approximate": "tanh"}  # whichever was asked for
        if function in PRODUCTS and args[0].dtype in HALVES:
            # An NPU sums in float32. So does a CPU, but many times slower unless it is asked to.
            require(args[0].dtype == args[1].dtype, "a product of mixed types")
            if not capturing and is_past_start_up():
                record[f"eager products on {threading.current_thread().name}"] += 1
            wide = [each.float() if isinstance(each, torch.Tensor) else each for each in args]
            return function(*wide, **kwargs).to(args[0].dtype)
        if kwargs.get("pin_memory"):
            result = function(*args, **kwargs | {"pin_memory": False})
            pinned.add(result.untyped_storage().data_ptr())
            return result
        if kwargs.get("non_blocking"):
            source = args[1] if function is torch.Tensor.copy_ else args[0]
            if source.untyped_storage().data_ptr() not in pinned:
                record[f"waits for an upload on {threading.current_thread().name}"] += 1
        if function is torch.device or not any(map(is_npu, [*args, *kwargs.values()])):
            return function(*args, **kwargs)
        args, kwargs = tree_map(lambda each: "cpu" if is_npu(each) else each, (args, kwargs))
        result = function(*args, **kwargs)
        if function is torch.Tensor.to:
            require(not capturing, "a copy from the host under capture")
            result = result.clone()
        if isinstance(result, torch.Tensor):
            require(result.dtype != torch.float64 and not result.is_complex(), f"{result.dtype} on the device")
        return result


class NPUGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        require(name not in HOST_OPERATORS, f"{name} under capture")
        if name.startswith(("index_put", "_index_put")) or operator is aten.index.Tensor:
            require(all(each is None or each.dtype != torch.bool for each in args[1]), "boolean indexing under capture")
        if operator is aten.index_copy_.default:
            cache, axis = args[:2]
            require(axis == 0 and cache.is_contiguous(), "index_copy_ rewrites all but axis 0 of a contiguous cache")
        result = operator(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                require(tensor.dtype != torch.float64 and not tensor.is_complex(), f"{tensor.dtype} in {name}")
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def pool(self):
        return self.own_pool

    def replay(self):
        for other in pools[self.own_pool]:  # they may lie in this graph's working memory
            other.fill_(0xFF)
        thread.replays += 1
        if is_past_start_up():
            record[f"replays on {threading.current_thread().name}"] += 1
        with torch._C.DisableTorchFunction():
            for operator, args, kwargs, result in self.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(new, torch.ScriptObject):  # a sum between ranks, which has only been started
                        torch.distributed.Work.unbox(new).wait()
                    elif old is not None and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextmanager
def graph(npu_graph, stream, capture_error_mode, pool=None):
    require(stream is not None, "a capture on the default stream")
    thread.capturing = True
    try:
        with npu_graph:
            yield
    finally:
        thread.capturing = False
    thread.graphs += 1
    npu_graph.own_pool = pool or object()
    pools.setdefault(npu_graph.own_pool, []).append(npu_graph.calls[-1][-1])
    record[f"pools on {threading.current_thread().name}"] += pool is None


def set_device(device):
    require(str(device) in ("0", "npu:0"), f"there is no device {device}")
    if not hasattr(thread, "graphs"):
        thread.graphs = thread.replays = 0
        Device().__enter__()


def npu_gelu(x, approximate="none"):
    return aten.gelu(x, approximate=approximate)


def npu_convert_weight_to_int4pack(weight):
    require(weight.dtype == torch.int32 and weight.is_contiguous(), "int4 is packed from contiguous int32")
    require(weight.shape[1] % 8 == 0 and weight.min() >= -8 and weight.max() <= 7, "int4 comes in eights, from -8 to 7")
    return ((weight & 15).unflatten(1, (-1, 8)) << NIBBLES).sum(2).int()


def npu_weight_quant_batchmatmul(x, weight, scale, offset=None, antiquant_group_size=0):
    require(weight.dtype in (torch.int8, torch.int32), "a quantised weight is int8, or int4 in int32")
    if weight.dtype == torch.int32:
        weight = (((weight[..., None] >> NIBBLES) & 15 ^ 8) - 8).flatten(1)
    inputs, outputs = weight.shape
    require(x.dim() == 2 and x.dtype in HALVES and x.dtype == scale.dtype, "x has two axes, and the scale's 16 bits")
    require(max(inputs, outputs) <= 65535, "a quantised weight has at most 65,535 rows and columns")
    require(offset is None or (offset.shape, offset.dtype) == (scale.shape, scale.dtype), "offsets are like scales")
    offset = torch.zeros_like(scale) if offset is None else offset
    if group := antiquant_group_size:
        require(group % 32 == 0 and group < inputs, "a group is a multiple of 32, and less than a column")
        require(scale.shape == (inputs // group, outputs), "a scale for each group")
        scale, offset = (each.repeat_interleave(group, dim=0) for each in (scale, offset))
    else:
        require(scale.shape in ((outputs,), (1, outputs)), "a scale for each output")
    return (x.float() @ ((weight + offset.float()) * scale.float())).to(x.dtype)


def init_process_group(backend, *args, init=torch.distributed.init_process_group):
    require(backend == "hccl", "NPUs sum through hccl")
    print(f"a rank on NPU {os.environ['ASCEND_RT_VISIBLE_DEVICES']}", flush=True)
    with torch._C.DisableTorchFunction():
        init("gloo", *args)


torch.distributed.init_process_group = init_process_group
library = torch.library.Library("npu", "DEF")
library.define("npu_gelu(Tensor x, *, str approximate='none') -> Tensor")
library.define("npu_convert_weight_to_int4pack(Tensor weight) -> Tensor")
library.define(
    "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, Tensor? antiquant_offset=None, *, "
    "int antiquant_group_size=0) -> Tensor"
)
for operator in (npu_gelu, npu_convert_weight_to_int4pack, npu_weight_quant_batchmatmul):
    library.impl(operator.__name__, operator, "CPU")
torch.utils.rename_privateuse1_backend("npu")
torch.npu = SimpleNamespace(
    device_count=lambda: 1,
    init=lambda: None,
    set_device=set_device,
    set_compile_mode=lambda jit_compile: None,
    config=SimpleNamespace(),
    Stream=lambda device: object(),
    set_stream=lambda stream: setattr(thread, "stream", stream),
    current_stream=lambda: getattr(thread, "stream", None),
    NPUGraph=NPUGraph,
    graph=graph,
)
if "NPU_RECORD" in os.environ:
    atexit.register(lambda: Path(os.environ["NPU_RECORD"]).write_text(json.dumps(record)))
