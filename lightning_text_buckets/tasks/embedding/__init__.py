"""Vectors for texts, learned from anchors, their positives and any hard negatives."""
