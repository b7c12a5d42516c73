"""What a network is made of. Start at `network`, which joins a backbone and a head.

`architecture` describes a network, and `backbones`, `small_resnet` and `heads` have fedsift's
parts. `external` wraps a user's or a library's network, and `roles` says which of its tensors the
sites share. `pretrained` gives a run its first weights.
"""
