"""What a site does with its rows."""
