"""The federation over Flower and Ray: messages, their transport, and privacy around them."""
