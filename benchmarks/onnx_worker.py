"""Time ONNX models on whichever ONNX Runtime this Python has. `benchmarks.onnx` runs it.

It takes a model and an .npz of inputs. For each line that it reads, it runs the model for a turn
and prints the median seconds. It imports nothing of dloss, which needs a newer NumPy than 1.19.2.
"""

import statistics
import sys
import time

import numpy as np
import onnxruntime

RUNS = 3


def main(model: str, inputs: str, output: str, threads: str) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session, feeds = onnxruntime.InferenceSession(model, options), dict(np.load(inputs))
    session.run(None, feeds)  # The runtime's arena grows on the first runs.
    np.save(output, session.run(None, feeds)[0][:64])
    print(onnxruntime.__version__, flush=True)
    for _ in sys.stdin:
        times = []
        for _ in range(RUNS):
            start = time.perf_counter()
            session.run(None, feeds)
            times.append(time.perf_counter() - start)
        print(statistics.median(times), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
