"""Loading data, saving state, and saving memory."""
