"""Reading and writing at positions that data gives."""
