"""ImageNet's five shifts in their published layouts, with one image for each class."""

import json

WNIDS = [f"n{7 * i + 1000:08d}" for i in range(1000)]
R, A = range(0, 1000, 5), range(1, 1000, 5)
# ObjectNet's folder k stands for ImageNet's class 8k, and for an even k for the next one too.
OBJECTNET = {f"thing_{k}": [8 * k, 8 * k + 1][: 2 - k % 2] for k in range(113)}


def write_shifts(root, image, wnids=WNIDS):
    """`image(i)` gives the bytes of a file that shows ImageNet's class `i`."""

    def write(folder, classes):
        for name, number in classes.items():
            (root / folder / name).mkdir(parents=True)
            (root / folder / name / "0.jpeg").write_bytes(image(number))

    write("imagenetv2-matched-frequency-format-val", {str(i): i for i in range(1000)})
    write("imagenet-r", {wnids[i]: i for i in R})
    (root / "imagenet-r/README.txt").write_text("about")
    write("imagenet-a", {wnids[i]: i for i in A})
    write("imagenet-sketch/sketch", {wnid: i for i, wnid in enumerate(wnids)})
    write("objectnet-1.0/images", {f: numbers[-1] for f, numbers in OBJECTNET.items()} | {"x": 999})
    mappings = root / "objectnet-1.0/mappings"
    mappings.mkdir()
    lines = {i: (3 * i + 5) % 1000 for i in range(1000)}  # Not in the order of the classes.
    files = {
        "folder_to_objectnet_label": {folder: folder.upper() for folder in (*OBJECTNET, "x")},
        "objectnet_to_imagenet_1k": {
            folder.upper(): "; ".join(f"name {i}, alias" for i in numbers)
            for folder, numbers in OBJECTNET.items()
        },
        "pytorch_to_imagenet_2012_id": lines,
    }
    for name, content in files.items():
        (mappings / f"{name}.json").write_text(json.dumps(content))
    names = (f"name {i}, alias\n" for i in sorted(lines, key=lines.get))
    (mappings / "imagenet_to_label_2012_v2").write_text("".join(names))
    return root
