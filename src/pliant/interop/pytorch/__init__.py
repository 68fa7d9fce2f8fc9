"""PyTorch's tensors, functions and modules in Pliant's programs. Importing a module here imports PyTorch."""
