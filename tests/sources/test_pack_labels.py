"""Which tokens of a pack are trained on, and what becomes of a document that doesn't fit."""

import numpy as np
import pytest

from objds import Packed, Reader
from objds.errors import ConfigError, DataError
from tests.support.saving import save_columns

NO, EOS = -100, 1
MASKS = ["assistant_masks", "completion_mask", "loss_mask"]


def reader_of(location, **columns):
    return Reader(save_columns(location, {name: list(map(np.array, rows)) for name, rows in columns.items()}))


def packs_of(reader, *arguments, **options):
    """In the order of their first tokens."""
    packs = [
        {name: one.tolist() for name, one in pack.items()}
        for pack in Packed(reader, "ids", *arguments, **options)
    ]
    return sorted(packs, key=lambda pack: pack["input_ids"])


@pytest.mark.parametrize("mask", MASKS)
def test_labels_honour_a_mask_and_an_eos_follows_its_last_token(folder_location, mask):
    reader = reader_of(
        folder_location, ids=[[10, 11, 12, 13], [20, 21, 22]], **{mask: [[0, 0, 1, 1], [1, 1, 0]]}
    )
    (pack,) = packs_of(reader, 10, eos=EOS)
    assert pack["input_ids"] == [10, 11, 12, 13, EOS, 20, 21, 22, EOS, EOS]
    assert pack["labels"] == [NO, NO, 12, 13, EOS, NO, 21, NO, NO, NO]
    (shifted,) = packs_of(reader, 10, eos=EOS, shift=True)
    assert shifted["input_ids"] == pack["input_ids"] and shifted["position_ids"] == pack["position_ids"]
    assert shifted["labels"] == [NO, 12, 13, EOS, NO, 21, NO, NO, NO, NO]
    assert shifted[mask] == [label != NO for label in shifted["labels"]]


def test_stored_labels_honour_the_masks_too(folder_location):
    reader = reader_of(
        folder_location, ids=[[10, 11, 12, 13]], labels=[[5, NO, 6, 7]], loss_mask=[[1, 1, 0, 1]]
    )
    assert packs_of(reader, 4)[0]["labels"] == [NO, NO, NO, 7]


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_stored_padding_has_no_labels_and_is_a_document_of_its_own(folder_location, method):
    ids, masks = [[10, 11, 12, 0, 0], [0, 0, 20, 21]], [[1, 1, 1, 0, 0], [0, 0, 1, 1]]
    (pack,) = packs_of(reader_of(folder_location, ids=ids, attention_mask=masks), 9, method)
    assert pack == {
        "input_ids": [10, 11, 12, 0, 0, 0, 0, 20, 21],
        "labels": [NO, 11, 12, NO, NO, NO, NO, NO, 21],
        "position_ids": [0, 1, 2, 0, 1, 0, 1, 0, 1],
    }


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("eos", [None, EOS])
@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_stored_padding_is_never_trained_on_wherever_a_pack_cuts_it(folder_location, method, eos, shift):
    pad = 7
    ids = [[pad] * left + [10, 11, 12, 13] + [pad] * right for left in range(4) for right in range(4)]
    masks = [[int(token != pad) for token in row] for row in ids]
    reader = reader_of(folder_location, ids=ids, attention_mask=masks)
    for length in range(2, 12):
        packs = Packed(reader, "ids", length, method, eos, shift=shift)[:]
        tokens, labels = packs["input_ids"], packs["labels"]
        predicted_from = tokens[labels != NO] if shift else tokens[:, :-1][labels[:, 1:] != NO]
        assert len(predicted_from) and pad not in predicted_from and pad not in labels


def test_shifted_labels_never_reach_into_the_next_document_or_pack(folder_location):
    reader = reader_of(folder_location, ids=[[10, 11, 12], [20, 21, 22, 23, 24]])
    assert Packed(reader, "ids", 4, shift=True)[:]["labels"].tolist() == [[11, 12, NO, NO], [22, 23, 24, NO]]


@pytest.mark.parametrize("marks", ["labels", *MASKS])
def test_rows_that_mark_their_answers_are_cut_only_on_request(folder_location, marks):
    ids = [[10, 11, 12], [20, 21, 22, 23, 24, 25], [30, 31, 32]]
    reader = reader_of(folder_location, ids=ids, **{marks: ids})

    def tokens(**options):
        return [pack["input_ids"] for pack in packs_of(reader, 4, eos=EOS, **options)]

    with pytest.raises(DataError, match=r'Row 1 is longer, with its eos, than a pack of 4.*overflow="drop"'):
        tokens()
    with pytest.raises(ConfigError, match=f'these have {marks!r}. Use method="best_fit"'):
        tokens(method="concat")
    first, last = [10, 11, 12, EOS], [30, 31, 32, EOS]
    assert tokens(overflow="drop") == [first, last]
    assert tokens(overflow="truncate") == [first, [20, 21, 22, 23], last]
    assert tokens(overflow="split", method="best_fit") == [first, [20, 21, 22, 23], [24, 25, EOS, EOS], last]
    assert tokens(overflow="split") == [first, [20, 21, 22, 23], [24, 25, EOS, 30], [31, 32, EOS, EOS]]
    assert [pack["input_ids"][0] for pack in packs_of(reader, 7)] == [10, 20]


def test_bad_choices_are_refused(folder_location):
    reader = reader_of(folder_location, ids=[[10, 11, 12]])
    with pytest.raises(ConfigError, match="no tokens of 'ids' to pack that fit 2"):
        Packed(reader, "ids", 2, overflow="drop")
    with pytest.raises(ConfigError, match="keeps the others whole"):
        Packed(reader, "ids", 2, "concat", overflow="truncate")
    with pytest.raises(ConfigError, match="overflow is"):
        Packed(reader, "ids", 2, overflow="wrap")
