"""Kernel IR to machine code through LLVM, and the native routines that programs call."""
