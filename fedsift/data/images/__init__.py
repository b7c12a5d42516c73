"""Images as files, bytes or Python objects. Start at `decoding`."""
