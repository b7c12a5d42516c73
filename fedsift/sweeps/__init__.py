"""Many runs from one file, and their tables, figures and report. Only cells load torch."""
