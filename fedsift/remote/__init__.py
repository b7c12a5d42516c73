"""A run whose sites read their own files: how it is opened, served and scored."""
