root: README
subtrees:
  - caption: Guides
    entries:
      - file: docs/unchanged
      - file: docs/training
      - file: docs/losses
      - file: docs/language-models
        entries:
          - file: docs/transformers
          - file: docs/deferred
          - file: docs/sharding
          - file: docs/hsigmoid
      - file: docs/pointwise
      - file: docs/rowwise
      - file: docs/recipes
      - file: docs/retrieval
      - file: docs/speech
      - file: docs/checker
      - file: docs/onnx
  - caption: Frameworks and devices
    entries:
      - file: docs/pytorch
      - file: docs/jax
      - file: docs/paddle
      - file: docs/devices
      - file: docs/gpu
  - caption: API reference
    entries:
      - file: docs/api/numpy
      - file: docs/api/losses
      - file: docs/api/torch
      - file: docs/api/transformers
      - file: docs/api/jax
      - file: docs/api/paddle
      - file: docs/api/onnx
      - file: docs/api/testing
  - caption: Reference
    entries:
      - file: docs/operators
      - file: docs/benchmarks
      - file: CHANGELOG
  - caption: Internals
    entries:
      - file: docs/architecture
      - file: docs/contributing
