"""The access log: what a call read of the world outside it, what it changed there, and the code that repeats both."""
