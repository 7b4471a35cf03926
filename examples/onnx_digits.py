"""Train a digit classifier with stock ONNX Runtime and NumPy, from a training graph."""

import argparse

import numpy as np
import onnx
import onnxruntime
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import dloss.onnx

# The nodes that ONNX Runtime's training build generates for this network. The stock build lacks
# the three in com.microsoft.
GRAPH = """
<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
digits (
    float[N, 64] x, int64[N] labels, bool training,
    float[64, H] w1, float[H] b1, float[H, 10] w2, float[10] b2
) => (
    float loss, float[N, 10] logits,
    float[64, H] w1_grad, float[H] b1_grad, float[H, 10] w2_grad, float[10] b2_grad
) <float ratio = {0.2}, float one = {1}, int64[1] batch = {0}> {
    z = Gemm(x, w1, b1)
    h = Relu(z)
    d, mask = Dropout<seed = 0>(h, ratio, training)
    logits = Gemm(d, w2, b2)
    loss, log_prob = SoftmaxCrossEntropyLoss(logits, labels)

    logits_grad = com.microsoft.SoftmaxCrossEntropyLossGrad(one, log_prob, labels)
    w2_grad = Gemm<transA = 1>(d, logits_grad)
    b2_grad = ReduceSum<keepdims = 0>(logits_grad, batch)
    d_grad = Gemm<transB = 1>(logits_grad, w2)
    h_grad = com.microsoft.DropoutGrad(d_grad, mask, ratio, training)
    z_grad = com.microsoft.ReluGrad(h_grad, z)
    w1_grad = Gemm<transA = 1>(x, z_grad)
    b1_grad = ReduceSum<keepdims = 0>(z_grad, batch)
}
"""
WIDTH, BATCH, RATE, MOMENTUM = 128, 64, 0.05, 0.9


def train(epochs: int) -> float:
    """Return the accuracy on digits that were held out."""
    model = dloss.onnx.expand(onnx.parser.parse_model(GRAPH))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    pixels, digits = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(
        (pixels / 16).astype(np.float32), digits.astype(np.int64), random_state=0
    )
    rng = np.random.default_rng(0)
    weights = {
        "w1": rng.standard_normal((64, WIDTH), np.float32) * (2 / 64) ** 0.5,
        "b1": np.zeros(WIDTH, np.float32),
        "w2": rng.standard_normal((WIDTH, 10), np.float32) / WIDTH**0.5,
        "b2": np.zeros(10, np.float32),
    }
    velocities = {name: np.zeros_like(weight) for name, weight in weights.items()}
    for epoch in range(1, epochs + 1):
        for rows in np.array_split(rng.permutation(len(x)), len(x) // BATCH):
            feeds = {"x": x[rows], "labels": y[rows], "training": np.array(True), **weights}
            gradients = session.run([f"{name}_grad" for name in weights], feeds)
            for name, gradient in zip(weights, gradients, strict=True):
                velocities[name] = MOMENTUM * velocities[name] + gradient
                weights[name] -= RATE * velocities[name]
        feeds = {"x": test_x, "labels": test_y, "training": np.array(False), **weights}
        loss, logits = session.run(["loss", "logits"], feeds)
        accuracy = float((logits.argmax(1) == test_y).mean())
        if epoch % 5 == 0 or epoch == epochs:
            print(f"epoch {epoch:3}: held-out loss {loss:.4f}, accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    train(max(1, parser.parse_args().epochs))
