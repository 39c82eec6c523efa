"""How a set of tags marks entities: by letters as in ``B-PER``, or by bare types beside an ``O``."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_text_buckets.store.ragged import Array

OUTSIDE = "O"

# The letters of IO, BIO, IOE, BIOES, BILOU, BMES and BMEWO, each as its letter in BIOES.
_ROLES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S", "W": "S"}
_LETTER = f"(?P<letter>(?i:[{''.join(_ROLES)}]))"
_TYPE = "(?P<type>.+)"
_FORMS = [re.compile(form) for form in (f"{_LETTER}[-_:.]{_TYPE}", f"{_TYPE}[-_:.]{_LETTER}", f"{_LETTER}(?P<type>)")]
_LOOKS_LIKE_OUTSIDE = ("0", "o")


class TagScheme(NamedTuple):
    """What each tag of a set means.

    Attributes:
        roles: For each tag, its letter in BIOES. A bare type is ``I``, so a run of one type is one entity.
        types: For each tag, the type of its entity, or ``""``.
        strays: The tags that do not fit the scheme of the others. Their role is ``O``.
    """

    roles: list[str]
    types: list[str]
    strays: list[str]

    def entities(self, numbers: Array, sentences: Array) -> tuple[Array, Array]:
        """The first word and the last of each entity, from the class number and the sentence of each word in order."""
        roles, types = np.array(self.roles)[numbers], np.unique(self.types, return_inverse=True)[1][numbers]
        joined = np.isin(roles[:-1], ["B", "I"]) & np.isin(roles[1:], ["I", "E"])
        joined &= (types[:-1] == types[1:]) & (sentences[:-1] == sentences[1:])
        inside = roles != OUTSIDE
        return np.flatnonzero(inside & ~np.append(False, joined)), np.flatnonzero(inside & ~np.append(joined, False))


def tag_scheme(tags: Sequence[str]) -> TagScheme | None:
    """The scheme of a set of tags, or None where they mark no entities, as parts of speech do not."""
    outside = OUTSIDE if OUTSIDE in tags else OUTSIDE.lower()
    inside = [tag for tag in tags if tag != outside]
    has_outside = len(inside) < len(tags)
    by_form = [(form, {tag: found for tag in inside if (found := form.fullmatch(tag))}) for form in _FORMS]
    for form, marked in sorted(by_form, key=lambda each: -len(each[1])):
        # One tag such as E-MAIL makes no scheme, and nor do a few parts of speech that are single letters.
        is_typed, share = form is not _FORMS[-1], len(marked) / max(len(inside), 1)
        has_b_or_i = any(found["letter"] in "BIbi" for found in marked.values())
        if (has_b_or_i and (share > 0.5 or (is_typed and (has_outside or share == 0.5)))) or (is_typed and share == 1):
            meanings = {tag: (_ROLES[found["letter"].upper()], found["type"]) for tag, found in marked.items()}
            break
    else:
        if OUTSIDE not in tags:
            return None
        meanings = {tag: ("I", tag) for tag in inside if tag not in _LOOKS_LIKE_OUTSIDE}
    roles, types = zip(*(meanings.get(tag, (OUTSIDE, "")) for tag in tags), strict=True)
    return TagScheme(list(roles), list(types), [tag for tag in inside if tag not in meanings])
