"""What keeps a site's rows from the server and from other sites.

Start at `masks`, which hides each site's part of a sum. `site_level` and `row_level` add
differential privacy around the federation. `hiding` and `withholding` tell a method how wide its
sums may be, and which classes are too rare to send.
"""
