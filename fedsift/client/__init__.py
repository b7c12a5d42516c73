"""What runs where the rows are: the ClientApp, its sites and their trainers."""
