"""The tensor side of a call of a program: its inputs, their memory and history, and its outputs."""
