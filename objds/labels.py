"""The names that Transformers gives a batch of tokens, and which tokens a language model is trained on."""

TOKENS, LABELS, POSITIONS, MASK = "input_ids", "labels", "position_ids", "attention_mask"

IGNORED = -100
"""The label that torch's and Transformers' losses leave out."""

LABEL_MASKS = (MASK, "assistant_masks", "completion_mask", "loss_mask")
"""A token has a label only where each of these that its row has is nonzero."""
