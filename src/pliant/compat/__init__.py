"""The glue that PyTorch programs lean on: devices, modes and older names. None of it computes anything.

Users reach these modules under PyTorch's paths, such as `pliant.cuda`. `pliant._aliases` has the table.
"""
