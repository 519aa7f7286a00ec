"""Small data sets, written in the benchmarks' published layouts."""

import csv
import pickle

import numpy as np
import transformers
from PIL import Image

from fl_debias.data.benchmarks.civilcomments import IDENTITIES


def picture(path, value, size=32):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (size, size), (value, 255 - value, 7)).save(path)


def cifar(folder, classes, form):
    """Returns the images (rows, height, width, channels) and labels, training rows first."""
    names = (
        [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
        if classes == 10
        else ["train", "test"]
    )
    rows = 300 // len(names)
    images = np.random.default_rng(0).integers(256, size=(300, 3072), dtype=np.uint8)
    labels = np.arange(300) % classes
    folder.mkdir(parents=True)
    for at, name in enumerate(names):
        x, y = images[at * rows : (at + 1) * rows], labels[at * rows : (at + 1) * rows]
        if form == "binary":
            columns = [y[:, None] // 5] * (classes == 100) + [y[:, None], x]
            (folder / f"{name}.bin").write_bytes(np.hstack(columns).astype(np.uint8).tobytes())
        else:
            key = b"labels" if classes == 10 else b"fine_labels"
            batch = {
                b"coarse_labels": (y // 5).tolist(),
                key: y.tolist(),
                b"data": x,
                b"filenames": [b"a.png"] * rows,
            }
            (folder / name).write_bytes(pickle.dumps(batch, protocol=form))
    return images.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels


def corrupted_cifar(root):
    for label in range(10):
        for place, biases in (
            ("1pct/align", [label] * 4),
            ("1pct/conflict", [9 - label]),
            ("1pct/valid", [label]),
            ("test", [0, 5]),
        ):
            for number, bias in enumerate(biases):
                picture(
                    root / "cifar10c" / place / str(label) / f"{number}_{label}_{bias}.png",
                    20 * label,
                )
    return root


def tiny_imagenet(root):
    lines = []
    for number, name in enumerate(("n02", "n01")):
        for image in range(12):
            picture(
                root / "tiny-imagenet-200/train" / name / "images" / f"{name}_{image}.JPEG",
                200 * number,
                64,
            )
        picture(root / "tiny-imagenet-200/val/images" / f"val_{number}.JPEG", 200 * number, 64)
        lines.append(f"val_{number}.JPEG\t{name}\t0\t0\t63\t63\n")
    (root / "tiny-imagenet-200/val/val_annotations.txt").write_text("".join(lines))
    return root


def celeba(root, suffix=".txt"):
    """Every other person is blond, and five in six blond people are women."""
    rows = [
        (
            f"{n:06}.jpg",
            1 if n % 2 else -1,
            1 if (n % 2 == 0) != (n % 12 < 2) else -1,
            max(0, n // 12 - 2),
        )
        for n in range(60)
    ]
    for name, blond, _, _ in rows:
        picture(root / "img_align_celeba" / name, 100 + 100 * blond, 20)
    if suffix == ".txt":
        attributes = [
            "60",
            "Bald Blond_Hair Male ",
            *(f"{n} -1 {b:2} {m:2}" for n, b, m, _ in rows),
        ]
        splits = [f"{name} {split}" for name, *_, split in rows]
    else:
        attributes = ["image_id,Bald,Blond_Hair,Male", *(f"{n},-1,{b},{m}" for n, b, m, _ in rows)]
        splits = ["image_id,partition", *(f"{name},{split}" for name, *_, split in rows)]
    (root / f"list_attr_celeba{suffix}").write_text("\n".join(attributes))
    (root / f"list_eval_partition{suffix}").write_text("\n".join(splits))
    return root


def civilcomments(root):
    root.mkdir(exist_ok=True)
    with (root / "all_data_with_identities.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["", "id", "comment_text", "split", "toxicity", *IDENTITIES])
        for n in range(60):
            toxic, mention = n % 2, (n % 2 == 1) != (n % 12 < 2)
            text = (
                ""
                if n == 0
                else f'{"awful" if toxic else "kind"}, "{"they" if mention else "it"}"\nsaid'
            )
            shares = [0.5 if mention and at == n % 8 else 0.49 for at in range(8)]
            writer.writerow(
                [n, n, text, ("train", "val", "test")[max(0, n // 12 - 2)], 0.5 * toxic, *shares]
            )
    return root


def tiny_bert(folder):
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "awful",
        "kind",
        "they",
        *"abcdefghijklmn",
    ]
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=4,
        intermediate_size=16,
    )
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(
        folder
    )
    return folder
