"""The glue that PyTorch programs lean on: devices, modes and older names. None of it computes anything.

Users reach these modules under PyTorch's paths, such as `pliant.cuda`. `pliant._aliases` has the table. Programs
import those paths and set attributes on them, so each is a module of its own, however small.
"""
