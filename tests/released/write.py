"""Write `data/`, as commit 4d9d232 did. Its files stand for users' own: never write them again.

PYTHONPATH=<a checkout of that commit>/src python -m tests.released.write
"""

import os
import pickle

import numpy as np
import onnx
import paddle
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers

import dloss
import dloss.onnx
import dloss.paddle
import dloss.torch as L
import dloss.transformers
from tests.released import uses


def trees():
    table, code = [[6, 1, -1]] * 2 + [[6, 0, -1]] + [[6, 0, 3]] * 2, np.zeros((5, 3), int)
    code[2:, 0] = code[1, 1] = code[3:, 1] = code[4, 2] = 1
    made = dict(
        complete=dloss.Tree.complete(5),
        huffman=dloss.Tree.huffman(uses.COUNTS),
        paths=dloss.Tree.from_paths(table, code),
    )
    np.savez("trees.npz", **{name: tree.to_array() for name, tree in made.items()})
    with open("trees.pickle", "wb") as file:
        pickle.dump(made, file)
    for name, tree in made.items():
        yield f"tree_{name}", uses.run_tree(tree)


def state_dicts():
    for name, tree in ("complete", 5), ("huffman", dloss.Tree.huffman(uses.COUNTS)):
        head = L.HSigmoid(5, tree)
        optimizer = torch.optim.Adam(head.parameters(), 0.1)
        head(uses.X, uses.LABELS).backward()
        optimizer.step()
        torch.save(dict(head=head.state_dict(), optimizer=optimizer.state_dict()), f"{name}.pt")
        safetensors.torch.save_model(head, f"{name}.safetensors")
        dcp.save(head.state_dict(), checkpoint_id=f"{name}.dcp")
        yield name, uses.run(head)


def modules():
    for name, module in ("holder", uses.Holder()), ("layers", uses.Layers()):
        torch.save(module, f"{name}.pickle")
        yield name, uses.run(module)
        program = torch.export.export(module, (uses.X, uses.LABELS))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds the writer's paths.
        torch.export.save(program, f"{name}.pt2")


def language_model():
    config = transformers.LlamaConfig(
        vocab_size=13, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=2, initializer_range=0.5,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    torch.save(model, "stock_llama.pickle")
    torch.save(dloss.transformers.patch(model), "patched_llama.pickle")
    yield "llama", uses.run_language_model(model)


def paddle_layer():
    layer = dloss.paddle.HSigmoidLoss(5, 5)
    paddle.save(layer.state_dict(), "hsigmoid.pdparams")
    yield "paddle", uses.run_paddle(layer)


def onnx_model():
    x, y, w = uses.X.numpy(), uses.LABELS.numpy(), np.zeros((4, 5), np.float32)
    tree = dloss.Tree.huffman(uses.COUNTS)
    functions = [
        *dloss.onnx.functions(dloss.cross_entropy, x, y, label_smoothing=0.1, opset=21),
        *dloss.onnx.functions(dloss.hsigmoid_loss, x, y, w, tree=tree, wrt="weight", opset=21),
    ]
    ce, dx, hsigmoid, dw = (f"dloss.{function.name}" for function in functions)
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "dloss": 1]>
        step (float[N, 5] x, int64[N] y, float[4, 5] w, float g)
            => (float a, float[N, 5] dx, float b, float[4, 5] dw) {{
            a = {ce}(x, y)
            dx = {dx}(g, x, y)
            b = {hsigmoid}(x, y, w)
            dw = {dw}(g, x, y, w)
        }}
    """)
    model.functions.extend(functions)
    onnx.save(model, "losses.onnx")
    yield "onnx", uses.run_onnx("losses.onnx")


if __name__ == "__main__":
    uses.DATA.mkdir()
    os.chdir(uses.DATA)  # A distributed checkpoint records the path that it is given.
    torch.manual_seed(0)
    paddle.seed(0)
    results = {}
    for write in trees, state_dicts, modules, language_model, paddle_layer, onnx_model:
        for name, arrays in write():
            results |= {f"{name}.{i}": np.asarray(a) for i, a in enumerate(arrays)}
    np.savez_compressed("results.npz", **results)
