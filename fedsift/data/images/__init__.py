"""Images as files, bytes or Python objects.

Start at `decoding`, which turns files and bytes into pixels. `folders` lists a folder of images.
`items` and `given_tensors` read the rows that stay in the user's own array or Dataset: `items` as
images for a built-in network, and `given_tensors` unchanged, for a network of the user's own.
`transforms` seeds a Dataset's random transforms.
"""
