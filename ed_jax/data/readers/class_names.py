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

# Names for ImageNet's homonyms, for files that give them no synonym. A key is a class, by its
# WordNet id or its number, and the word that it shares with another class.
_HOMONYMS = {
    ("n02012849", "crane"): "crane bird",
    ("134", "crane"): "crane bird",
    ("n03126707", "crane"): "construction crane",
    ("517", "crane"): "construction crane",
    ("n02113186", "cardigan"): "Cardigan Welsh corgi",
    ("264", "cardigan"): "Cardigan Welsh corgi",
    ("n03710721", "maillot"): "tank suit",
    ("639", "maillot"): "tank suit",
}
# A whole cell in double quotes, within which a quote is doubled.
_QUOTED_CELL = re.compile(r'(?<![^\s,;:])"(?:[^"]|"")*"(?![^\s,;:])')


def readable_names(classes: Sequence[str], path: epath.Path | None = None) -> tuple[str, ...]:
    """Returns a name for each class: from a file, or else the class's own.

    The file is a list, which is matched by name, by number, or else in the classes' order. Or it
    maps each class to its name: as lines, as JSON, or as the `id2label` of a model's
    `config.json`. Of several synonyms after commas, the first is used.
    """
    return tuple(synonyms[0] for synonyms in _synonyms(classes, path))


def distinct_names(classes: Sequence[str], path: epath.Path | None) -> tuple[str, ...]:
    """Returns `readable_names`, but gives classes that would share a name a later synonym."""
    all_synonyms = _synonyms(classes, path)
    first_name_counts = collections.Counter(synonyms[0].casefold() for synonyms in all_synonyms)
    names = [
        _distinct_name(class_name, synonyms, first_name_counts)
        for class_name, synonyms in zip(classes, all_synonyms, strict=True)
    ]
    name, count = collections.Counter(map(str.casefold, names)).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{count} classes are called {name!r}, so their prompts would be equal; tell them "
            "apart in data.class_names, or set data.distinct_names=false."
        )
    return tuple(names)


def _distinct_name(
    class_name: str, synonyms: list[str], first_name_counts: Mapping[str, int]
) -> str:
    """Picks a class's first synonym, or if that is shared, one that is no class's first."""
    first, *later = synonyms
    if first_name_counts[first.casefold()] == 1:
        return first
    unused = [synonym for synonym in later if synonym.casefold() not in first_name_counts]
    if unused and unused[0]:
        return unused[0]
    return _HOMONYMS.get((class_name, first.casefold()), first)


def _synonyms(classes: Sequence[str], path: epath.Path | None) -> list[list[str]]:
    """Returns each class's synonyms from a file, or without one the class's own name."""
    if path is None:
        if all(re.fullmatch(r"n?\d+", name) for name in classes):
            raise InputError(
                f"CLIP needs words for the classes, which have names like {classes[0]!r}; set "
                "data.class_names to a file with one on each line."
            )
        return [[name.replace("_", " ")] for name in classes]

    entries = _read(path, classes)
    if isinstance(entries, Mapping):
        names = _match_mapping(entries, classes)
    else:
        names = _match_list(entries, classes)
    if len(names) != len(classes):
        raise InputError(
            f"{path} has {len(names)} names, and the data {len(classes)} classes; give one for "
            "each in data.class_names, or set it to '' to use the data's own."
        )
    all_synonyms = []
    for class_name, name in zip(classes, names, strict=True):
        synonyms = [synonym.replace("_", " ").strip() for synonym in str(name).split(",")]
        if name is None or not synonyms[0]:
            raise InputError(f"{path} has no name for the class {class_name!r}; add one.")
        all_synonyms.append(synonyms)
    return all_synonyms


def _match_mapping(entries: Mapping[Any, Any], classes: Sequence[str]) -> list[Any]:
    """Looks each class up, with None for a missing one. A mapping from 0, 1, … may be a list."""
    by_key = {class_key(str(key)): name for key, name in entries.items()}
    numbers = [str(number) for number in range(len(by_key))]
    has_every_class = set(map(class_key, classes)) <= set(by_key)
    if set(by_key) == set(numbers) and not has_every_class:
        return _match_list([by_key[number] for number in numbers], classes)
    # A class's own spelling comes first, as `A` and `a` may be two classes.
    return [entries.get(name, by_key.get(class_key(name))) for name in classes]


def _match_list(names: list[Any], classes: Sequence[str]) -> list[Any]:
    """Puts a list of names in the classes' order: by name, by number, or else as it is."""
    positions = outputs_for(classes, [str(name) for name in names])
    matched = [names[position] for position in positions if position is not None]
    if len(matched) == len(classes):
        return matched
    if len(names) == len(classes) and all(name.isdecimal() for name in classes):
        in_numeric_order = sorted(classes, key=int)  # Such as 1 to 10.
        return [names[in_numeric_order.index(name)] for name in classes]
    return names


def _read(path: epath.Path, classes: Sequence[str]) -> dict[Any, Any] | list[Any]:
    text = storage.read_text(path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "["))
    return _parse_json(text, path) if is_json else _parse_lines(text, classes)


def _parse_lines(text: str, classes: Sequence[str]) -> dict[str, str] | list[str]:
    """Reads a mapping if the lines begin with the classes, and otherwise a list of names."""
    # A quoted cell may span lines.
    text = _QUOTED_CELL.sub(lambda cell: " ".join(cell[0].split()), text)
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    pairs = [re.split(r"[\s,;:]+", line, maxsplit=1) for line in lines]
    by_first_word = {_unquoted(pair[0]): _unquoted(pair[1]) for pair in pairs if len(pair) == 2}
    # A word or a number may begin a name, as in `2 stars`. A WordNet id can only be a key.
    wordnet_ids = {class_key(name) for name in classes if re.fullmatch(r"n\d+", name)}
    listed_ids = wordnet_ids & set(map(class_key, by_first_word))
    if len(listed_ids) > len(classes) / 2 or set(classes) <= set(by_first_word):
        return by_first_word
    return [_unquoted(line) for line in lines]


def _unquoted(cell: str) -> str:
    return re.sub(r'^"(.*)"$', lambda match: match[1].replace('""', '"'), cell)


def _parse_json(text: str, path: epath.Path) -> dict[Any, Any] | list[Any]:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}); mend it.") from None
    if isinstance(content, list):
        return content
    if not isinstance(content, dict):
        return []
    names = {}
    for key, value in content.get("id2label", content).items():
        if isinstance(value, list) and len(value) == 2:
            # Keras's index of ImageNet holds [class, name] under each number.
            class_name, name = value
            names[class_name] = name
        else:
            names[key] = value
    return names
