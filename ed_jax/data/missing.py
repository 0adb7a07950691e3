"""The marks that people and programs write in place of a missing value.

All are in lower case, unless their comment says otherwise. The lists differ because a word such
as `none` is a missing value among numbers, but can be a category among words. Stored runs depend
on them, as they decide which classes and inputs a data set has.
"""

from collections.abc import Sequence

import numpy as np

_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#nv")
_DASHES = ("-", "--", "–", "—", ".")

# Among labels that are words, these are never a class, wherever the labels come from.
IN_LABELS = ("", "?", "nan", "<na>", "#n/a")
# NumPy spells a missing date so, in exactly this case. In another case it could be a name.
NOT_A_TIME = "NaT"

# In a table, these are missing values in a column of any kind.
IN_CELLS = (*IN_LABELS, "n/a", "null", "\\n", *_SPREADSHEET_ERRORS)
# As the labels of texts, `null` and `n/a` can be classes. The run lists them with the others.
IN_LABELS_OF_TEXTS = tuple(mark for mark in IN_CELLS if mark not in ("null", "n/a"))
# These can be categories, but pandas reads them as missing.
NONE_WORDS = ("na", "none")
# In a table, these are missing values in a column of numbers.
IN_NUMBERS = (*IN_CELLS, *NONE_WORDS, *_DASHES)
# The commonest of those, in the case in which files spell them.
COMMON_IN_NUMBERS = ("", "NA", "?")

# A held-out split has had its labels withheld if it has no others than these.
WITHHELD_IN_ARRAYS = (*IN_CELLS, "-1", "-1.0", "-100")
WITHHELD_IN_TABLES = (*IN_NUMBERS, "-1", "-100", "unknown")

# A class with such a name is trained, with a note that it may be none.
DOUBTFUL_CLASSES = (
    *IN_LABELS,
    *NONE_WORDS,
    *("null", "n/a", "-", "-1", "-100", "unknown", "unlabeled", "unlabelled"),
)


def rare_dashes(words: Sequence[str], counts: np.ndarray) -> set[str]:
    """Finds the dashes that mark a missing label, by being under a fifth of all labels.

    Beside a `+`, a dash is a class however rare it is.
    """
    if "+" in words:
        return set()
    total = counts.sum()
    rare = {word for word, count in zip(words, counts, strict=True) if 5 * count < total}
    return rare.intersection(_DASHES)
