"""How sites agree on their columns' kinds and scales, by exchanging summaries and never rows."""
