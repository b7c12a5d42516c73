"""The commands that write a deployment's folders, or change them.

- At the server: `creation` is ``init``, `addition` is ``add``, `removal` is ``remove``, and
  `renewal` is ``renew``.
- At a site: `acceptance` is ``key`` and ``accept``.
- At both: `upgrading` is ``upgrade``.

Start with `creation`. The commands at the server share `consortium`, `membership`, and `site_setup`
for a new site's folder. `generated` writes the files that follow from a manifest, such as a site's
`guide`. Each change is a `transaction`, makes any `toml_edits` in place, and ends in a `summary`.
"""
