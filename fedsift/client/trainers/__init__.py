"""What a site does with its rows. One trainer per file."""
