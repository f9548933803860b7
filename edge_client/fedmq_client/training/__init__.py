"""The training loop and its rules, which every back end shares. They need only NumPy."""
