"""One Flower Strategy per file, each with the `Role` that sites play in it."""
