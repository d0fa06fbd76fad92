"""From a `Program` to LLVM IR, and on to an object file."""
