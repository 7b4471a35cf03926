"""The ONNX functions on two runtimes, as `tests.contract` takes a front end."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from packaging.version import Version

import dloss.onnx


def info(name, dtype, rank):
    """A value whose every size is dynamic."""
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, [None] * rank)


def infos(arrays):
    return [info(name, a.dtype, a.ndim) for name, a in arrays.items()]


def model_of(nodes, inputs, outputs, opset=17, functions=(), **graph):
    imports = {"": opset, "com.microsoft": 1} | {f.domain: 1 for f in functions}
    return helper.make_model(
        helper.make_graph(nodes, "graph", inputs, outputs, **graph),
        opset_imports=[helper.make_opsetid(*pair) for pair in imports.items()],
        functions=functions,
        ir_version=10,
    )


def session(model, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def _loads(opset):
    ends = [info("x", "float32", 0)]
    try:
        return session(model_of([], ends, ends, opset))
    except Fail:
        return None


NEWEST = next(filter(_loads, range(onnx.defs.onnx_opset_version(), 0, -1)))
assert NEWEST >= 28 or Version(onnxruntime.__version__) < Version("1.32")


def on_runtime(model, feeds):
    onnx.checker.check_model(model, full_check=True)
    return session(model).run(None, feeds)


def on_reference(model, feeds):
    with np.errstate(all="ignore"):
        return [np.asarray(a) for a in ReferenceEvaluator(model).run(None, feeds)]


def _through_float32(model, feeds):
    """ONNX Runtime cannot exchange bfloat16 with NumPy, so cast at the graph's edges."""
    graph, narrow, wide = model.graph, onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT
    nodes = list(graph.node)
    narrowed = [v.type.tensor_type.elem_type == narrow for v in graph.output]
    for value in *graph.input, *graph.output:
        if value.type.tensor_type.elem_type == narrow:
            inner, value.type.tensor_type.elem_type = value.name, wide
            value.name = f"wide_{inner}"
            if inner in feeds:
                feeds[value.name] = feeds.pop(inner).astype(np.float32)
                nodes.insert(0, helper.make_node("Cast", [value.name], [inner], to=narrow))
            else:
                nodes.append(helper.make_node("Cast", [inner], [value.name], to=wide))
    graph.CopyFrom(helper.make_graph(nodes, "graph", graph.input, graph.output))
    return narrowed


def both_passes(functions, arrays, upstream, opset):
    """A model that calls the two functions under their own names for inputs and outputs."""
    outputs = [info("output", upstream.dtype, upstream.ndim)]
    for name in functions.backward.output:
        like = arrays.get(name.removesuffix("_grad"), np.zeros(1, np.int64))
        outputs.append(info(name, like.dtype, like.ndim))
    nodes = [helper.make_node(f.name, f.input, f.output, domain=f.domain) for f in functions]
    return model_of(nodes, infos(arrays | {"output_grad": upstream}), outputs, opset, functions)


def front(operator, arguments, upstream, wrt, run=on_runtime, opset=21):
    arrays = {name: a for name, a in arguments.items() if isinstance(a, np.ndarray)}
    declared = dict(zip(arrays, infos(arrays), strict=True))
    if operator == "hsigmoid_loss":  # The default tree follows from its size.
        declared["weight"] = arrays["weight"]
    functions = dloss.onnx.functions(operator, **arguments | declared, opset=opset, wrt=wrt)
    model = both_passes(functions, arrays, upstream, opset)
    feeds = arrays | {"output_grad": upstream}
    narrowed = _through_float32(model, feeds)
    results = [
        a.astype("bfloat16") if narrow else a
        for a, narrow in zip(run(model, feeds), narrowed, strict=True)
    ]
    found = dict(zip(["output", *functions.backward.output], results, strict=True))
    for name in wrt:
        if f"{name}_grad_rows" in found:
            rows, values = found[f"{name}_grad_rows"], found[f"{name}_grad"]
            assert (np.diff(rows) > 0).all()
            found[f"{name}_grad"] = dloss.SparseRows(arrays[name].shape, rows, values).to_dense()
    return found["output"], [found[f"{name}_grad"] for name in wrt]
