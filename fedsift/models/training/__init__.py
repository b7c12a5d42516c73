"""How a network takes its steps. Start at `loop`."""
