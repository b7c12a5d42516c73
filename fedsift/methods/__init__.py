"""The maths, on arrays and tensors. Nothing here does I/O or knows of Flower or Ray."""
