"""What the Triton kernels share.

`tiles` cuts arrays of any strides into tiles, which a kernel reads and writes through `views`.
`sums` reduces a loss without atomics, `math` keeps the contract on approximate hardware,
`recording` records a pass, and `launch` starts a kernel. `passes` runs a pass once `trial` has
checked its kernels. Only that check waits for the device.

Triton turns an integer argument equal to 1 into a constant, which has no methods, and reads the
annotations `int` and `float` as 32-bit types. So a kernel's numbers are annotated `Value`.
In Triton 3.6 no tuple may hold None, not even one that is unpacked at once. A loop does not
carry `previous = current` if both began as one value, although the interpreter does.
"""
