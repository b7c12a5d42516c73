"""The networks, and the device that they run on."""
