"""What runs a program: the interpreter, the CPU engine, and the Triton and CUDA kernels."""
