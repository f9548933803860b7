"""A trained model as a file for other programs, checked against PyTorch before it is kept."""
