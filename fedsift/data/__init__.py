"""Readers, encoders, evidence, and the rows that a site holds."""
