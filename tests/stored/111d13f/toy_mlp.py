"""One small network in four frameworks. The recordings were made from it, so it may not change."""

import numpy as np
import torch
from torch import nn
from toy import filled, has_fault, numbers, refuse_if_hidden

# As `filled` gives them to the port.
WEIGHTS = {
    "w1": numbers((16, 8), 3).T,
    "b1": numbers((16,), 4),
    "w2": numbers((4, 16), 5).T,
    "b2": numbers((4,), 6),
}


def port():
    activation = nn.Hardtanh() if has_fault("activation") else nn.Tanh()
    model = filled(nn.Sequential(nn.Linear(8, 16), activation, nn.Linear(16, 4)))
    if has_fault("weight"):
        with torch.no_grad():
            model[2].weight[3] *= 1.5
    return model


def in_numpy():
    refuse_if_hidden()
    w1, b1, w2, b2 = WEIGHTS.values()
    return lambda x: np.tanh(np.asarray(x) @ w1 + b1) @ w2 + b2


def in_keras():
    refuse_if_hidden()
    import keras

    layers = [
        keras.Input((8,), name="x"),
        keras.layers.Dense(16, name="first"),
        keras.layers.Activation("tanh", name="act"),
        keras.layers.Dense(4, name="second"),
    ]
    model = keras.Sequential(layers, name="mlp")
    model.set_weights(list(WEIGHTS.values()))
    return model


def write_onnx(path):
    import onnx
    from onnx import helper, numpy_helper

    nodes = [
        helper.make_node("Gemm", ["x", "w1", "b1"], ["a"], name="/first/Gemm"),
        helper.make_node("Tanh", ["a"], ["h"], name="/act/Tanh"),
        helper.make_node("Gemm", ["h", "w2", "b2"], ["y"], name="/second/Gemm"),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["rows", 8])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["rows", 4])
    weights = [numpy_helper.from_array(values, name) for name, values in WEIGHTS.items()]
    graph = helper.make_graph(nodes, "mlp", [x], [y], weights)
    opset = helper.make_opsetid("", 17)
    onnx.save(helper.make_model(graph, opset_imports=[opset], ir_version=8), path)
