"""Find rows that are equal. Where copies of a row have different labels, one must be wrong."""

import numpy as np

from fedsift.core.arrays import Array, Mask
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.core.site import Groups

_MAX_CHANCE_MATCHES = 0.1  # if chance would give a row more equals than this, they are no copies
_BLOCK_ROWS = 4096  # limits memory


def conflicting_copies(inputs: Array, labels: Labels) -> Mask:
    """Mark the copies of a row that have different labels. One is wrong, whatever the judge says.

    In a table of a few coarse columns, different cases can be equal by chance. So equal rows are
    not taken for copies if they are many, or if many other rows match either half of their columns.

    Args:
        inputs: n × d rows.
        labels: n, of which ``NO_LABEL`` conflicts with nothing.
    """
    middle = inputs.shape[1] // 2
    first_halves = _row_hashes(inputs[:, :middle])
    second_halves = _row_hashes(inputs[:, middle:])
    groups, group_sizes = _group_equal(first_halves * np.uint64(3) + second_halves)

    is_labelled = labels != NO_LABEL
    labelled_in_group = np.bincount(groups, is_labelled)[groups]
    label_values = labels.max(initial=0) + 2  # the classes, and ``NO_LABEL``
    _, same_label_in_group = _group_equal(groups * label_values + labels)
    disagrees = is_labelled & (same_label_in_group < labelled_in_group)

    # The number of rows that would match in both halves, if the halves were independent.
    _, first_matches = _group_equal(first_halves)
    _, second_matches = _group_equal(second_halves)
    chance_matches = (first_matches - group_sizes) * (second_matches - group_sizes) / len(labels)
    are_copies = (chance_matches < _MAX_CHANCE_MATCHES) & (group_sizes <= Groups.MAX_COPIES)
    return np.asarray(disagrees & are_copies)


def equal_rows(inputs: Array) -> Groups:
    """Group each of n × d rows with the rows that are equal to it."""
    groups, _ = _group_equal(_row_hashes(inputs))
    return Groups(groups, copies=False)[:]  # slicing renumbers each group by its first row


def _row_hashes(inputs: Array) -> Array:
    """Return a 64-bit number for each row, which is the same for equal rows."""
    factors = np.random.default_rng(inputs.shape[1]).integers(2**63, size=inputs.shape[1])
    odd_factors = 2 * factors.astype(np.uint64) + 1
    blocks = np.array_split(inputs, 1 + len(inputs) // _BLOCK_ROWS)
    hashes = [block.astype(np.float32).view(np.uint32) @ odd_factors for block in blocks]
    return np.concatenate(hashes)


def _group_equal(keys: Array) -> tuple[Labels, Labels]:
    """Group equal keys. Return the number of each key's group, and the size of that group."""
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return groups, sizes[groups]
