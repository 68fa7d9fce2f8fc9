"""The intermediate representation: record, verify, print and interpret graphs of primitives."""
