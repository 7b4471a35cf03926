"""Losses that are one expression for each element. The built-in ones and users' are made alike.

`tracing` turns a function into an expression, `derivatives` differentiates that, and `lowering`
spells it in the few operations that `arrays`, `cpu` and `gpu` each emit.
"""
