"""Graph to kernel IR, one pass a file. This layer knows no LLVM."""
