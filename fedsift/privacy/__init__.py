"""What keeps a site's rows from the server and from other sites.

There are three protections, and each has one place to start reading:

- `limits` tells a method what it may send. Its rules are in `withholding` (classes that are too
  rare) and `hiding` (how wide a sum may be, and how much jitter it needs).
- `masks` hides each site's part of a sum, with the help of `secret_sharing`.
- `differential` adds differential privacy around the federation. It applies a `mechanism`, either
  `site_level` or `row_level`. The arithmetic of both is in `gaussian`.

Methods ask `limits.Limits`, and never read the privacy settings.
"""
