"""The judge, and each site's verdicts. A package named audit would hide `fedsift.audit`."""
