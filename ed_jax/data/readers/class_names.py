"""Words for a data set's classes, as a prompt needs them."""

import collections
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from ed_jax import storage
from ed_jax.core.errors import InputError
from ed_jax.data.classes import class_key, outputs_for

# ImageNet's homonyms, by WordNet id and by number, for files that give them no synonym.
_HOMONYMS = {
    (key, word): name
    for *keys, word, name in (
        ("n02012849", "134", "crane", "crane bird"),
        ("n03126707", "517", "crane", "construction crane"),
        ("n02113186", "264", "cardigan", "Cardigan Welsh corgi"),
        ("n03710721", "639", "maillot", "tank suit"),
    )
    for key in keys
}
_QUOTED = re.compile(r'(?<![^\s,;:])"(?:[^"]|"")*"(?![^\s,;:])')


def readable_names(classes: Sequence[str], path: epath.Path | None = None) -> tuple[str, ...]:
    """A name for each class: from a file, or else the class's own.

    The file is a list, which is matched by name, by number, or else in the classes' order. Or it
    maps each class to its name: as lines, as JSON, or as the `id2label` of a model's
    `config.json`. Of several synonyms after commas, the first is used.
    """
    return tuple(synonyms[0] for synonyms in _synonyms(classes, path))


def distinct_names(classes: Sequence[str], path: epath.Path | None) -> tuple[str, ...]:
    """`readable_names`, with a later synonym for a class whose first is another's too."""
    synonyms = _synonyms(classes, path)
    firsts = collections.Counter(own[0].casefold() for own in synonyms)
    names = [
        own[0]
        if firsts[own[0].casefold()] == 1
        else next((x for x in own[1:] if x.casefold() not in firsts), None)
        or _HOMONYMS.get((name, own[0].casefold()), own[0])
        for name, own in zip(classes, synonyms, strict=True)
    ]
    name, count = collections.Counter(map(str.casefold, names)).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{count} classes are called {name!r}, so their prompts would be equal; tell them "
            "apart in data.class_names, or set data.distinct_names=false."
        )
    return tuple(names)


def _synonyms(classes: Sequence[str], path: epath.Path | None) -> list[list[str]]:
    if path is None:
        if all(re.fullmatch(r"n?\d+", name) for name in classes):
            raise InputError(
                f"CLIP needs words for the classes, which have names like {classes[0]!r}; set "
                "data.class_names to a file with one on each line."
            )
        return [[name.replace("_", " ")] for name in classes]
    given = _read(path, classes)
    if isinstance(given, Mapping):
        keyed = {class_key(str(key)): name for key, name in given.items()}
        numbers = list(map(str, range(len(keyed))))
        if set(keyed) == set(numbers) and not set(map(class_key, classes)) <= set(keyed):
            given = [keyed[number] for number in numbers]
    if isinstance(given, Mapping):  # Its own spelling first, as `A` and `a` may be two classes.
        given = [given.get(own, keyed.get(class_key(own))) for own in classes]
    elif None not in (found := outputs_for(classes, list(map(str, given)))):
        given = [given[i] for i in found]
    elif len(given) == len(classes) and all(name.isdecimal() for name in classes):
        ranks = sorted(classes, key=int)  # Such as 1 to 10.
        given = [given[ranks.index(name)] for name in classes]
    if len(given) != len(classes):
        raise InputError(
            f"{path} has {len(given)} names, and the data {len(classes)} classes; give one for "
            "each in data.class_names, or set it to '' to use the data's own."
        )
    synonyms = [[x.replace("_", " ").strip() for x in str(name).split(",")] for name in given]
    for own, name, words in zip(classes, given, synonyms, strict=True):
        if name is None or not words[0]:
            raise InputError(f"{path} has no name for the class {own!r}; add one.")
    return synonyms


def _unquoted(cell: str) -> str:
    return re.sub(r'^"(.*)"$', lambda match: match[1].replace('""', '"'), cell)


def _read(path: epath.Path, classes: Sequence[str]) -> Any:
    text = storage.read_text(path)
    if path.suffix.lower() != ".json" and not text.lstrip().startswith(("{", "[")):
        text = _QUOTED.sub(lambda cell: " ".join(cell[0].split()), text)  # It may span lines.
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        pairs = [re.split(r"[\s,;:]+", line, maxsplit=1) for line in lines]
        keyed = {_unquoted(pair[0]): _unquoted(pair[1]) for pair in pairs if len(pair) == 2}
        # A word or a number may begin a name, as in `2 stars`. A WordNet id can only be a key.
        codes = {class_key(name) for name in classes if re.fullmatch(r"n\d+", name)}
        coded = len(codes & set(map(class_key, keyed))) > len(classes) / 2
        return keyed if coded or set(classes) <= set(keyed) else list(map(_unquoted, lines))
    try:
        content = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}); mend it.") from None
    if not isinstance(content, dict):
        return content if isinstance(content, list) else []
    content = content.get("id2label", content)
    # Keras's index of ImageNet holds [class, name] under each number.
    return dict(
        (value[0], value[1]) if isinstance(value, list) and len(value) == 2 else (key, value)
        for key, value in content.items()
    )
