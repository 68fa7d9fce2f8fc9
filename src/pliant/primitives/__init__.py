"""The strict ops from which all others are made, one module for each family."""
