"""A compiler from a step's ONNX graph to machine code. It needs no C compiler and no torch.

`lowering` turns the graph into a `Program`, the kernels that compute one row of the batch;
`rewrites` fuses them; `codegen` writes LLVM IR for a `Target`. The result is either loaded into
this process (`cache`, `executable`) or written out for a C program (`header`).
"""
