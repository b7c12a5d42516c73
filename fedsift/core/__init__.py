"""What a method is written against. It imports nothing else of fedsift."""
