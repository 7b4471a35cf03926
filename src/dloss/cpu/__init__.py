"""What the CPU kernels share: vectors, memory access, compilation and threads."""
