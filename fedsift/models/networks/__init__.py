"""What a network is made of. Start at `network`, which joins a backbone and a head."""
