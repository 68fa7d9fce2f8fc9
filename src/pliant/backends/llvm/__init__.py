"""What every backend that goes through LLVM shares: the writer of IR, scalar ops and their math, and the disk cache."""
