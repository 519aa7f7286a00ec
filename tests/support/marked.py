"""Sites whose data holds marked values, in columns, in texts and in file names."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from tests.support.deployment import SITES

MARK = "zqxjkvw"
_TRAINING = "data.label=outcome", "rounds=1", "bise.enabled=false", "model.pretrained=false"


def marked_table(site, rows=240):
    """Every marked value points to a person, and says at which site."""
    rng, at = np.random.default_rng(int(site)), np.arange(rows)
    person, is_sick = at // 3, rng.random(rows) < 0.4
    words = [f"{MARK}{site}{''.join(chr(97 + int(d)) for d in str(own))}" for own in person]

    def rarely(common, mark):
        return np.where(person == 7, f"{MARK}{site}{mark}", common)

    return pd.DataFrame(
        {
            "name": [f"Mrs {word}" for word in words],
            "remark": words,  # a header that gives nothing away
            "weight": (70 + 15 * is_sick + rng.normal(0, 10, rows)).round(1),
            "ward": rarely(rng.choice(["surgery", "cardiology"], rows), "ward"),
            "sex": rarely(np.where(person % 2, "female", "male"), "sex"),
            "town": rarely(np.where(person % 3, "Leeds", "York"), "town"),
            "outcome": np.where(is_sick, "sick", "well"),
        }
    )


def as_table(table, folder):
    return table, ["data.bias=sex", "data.audit=town", "data.categorical=name,remark,ward"]


def as_texts(table, folder):
    note = table.name + " feels " + table.outcome + " on the ward " + table.ward
    return table.assign(note=note)[["note", "town", "outcome"]], ["data.text=note"]


def as_images(table, folder):
    files = [f"{name} {at}.png" for at, name in enumerate(table.name)]
    for at, file in enumerate(files):
        pixels = np.random.default_rng(at).integers(0, 255, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(folder / file)
    listed = table.assign(scan=files)[["scan", "remark", "ward", "outcome"]]
    return listed, ["data.image=scan", "data.image_size=8"]


def write_marked(form):
    """Each site's file, and the settings of a run on them."""
    data = {site: Path(f"{MARK}{site}folder", f"{MARK}{site}file.csv").resolve() for site in SITES}
    for site, path in data.items():
        path.parent.mkdir()
        table, settings = form(marked_table(site), path.parent)
        table.to_csv(path, index=False)
    return data, [*_TRAINING, *settings]


def marks_in(text):
    return {site for site in SITES if f"{MARK}{site}".encode() in text.lower()}


def marks(*places):
    """The sites whose marks are in these files and folders."""
    files = [own for place in places for own in (place, *place.rglob("*")) if own.is_file()]
    return marks_in(b"".join(os.fsencode(own.name) + own.read_bytes() for own in files))
