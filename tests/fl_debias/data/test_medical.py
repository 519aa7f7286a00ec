"""DICOM, NIfTI, volumes and deep images give the pixels that a viewer shows."""

import shutil
import stat
import struct
import zlib
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
import tifffile
import torch
from PIL import Image
from pydicom import uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi_lut

from fl_debias import Predictor
from fl_debias.base.errors import UserError
from fl_debias.data.forms.registry import FORMS
from fl_debias.data.images.files import facts_of, read_file, survey
from fl_debias.data.images.scan import viewed
from fl_debias.data.inputs.pixels import image_encoding
from fl_debias.data.settings import DataSettings
from fl_debias.data.site import read_site
from tests.fl_debias.data.test_own_data import dataset, look, says, splits_of
from tests.support.runs import run
from tests.support.scans import dicom, nifti, series

PLAIN = DataSettings(name="image-list")
PYDICOM = Path(pydicom.__file__).parent / "data" / "test_files"
NIBABEL = Path(nibabel.__file__).parent / "tests" / "data"
VOLUME = np.random.default_rng(0).integers(0, 4096, (5, 6, 7)).astype(np.uint16)


def noise(seed, level=2000, shape=(8, 8)):
    return (level + np.random.default_rng(seed).integers(-200, 200, shape)).astype(np.uint16)


def read_new(source, data=PLAIN, size=8):
    encoding = image_encoding([3, size, size], "unit")
    inputs, _, names = FORMS["image-list"].read_new(source, encoding, data, [])
    return inputs, inputs.encoder(encoding)(torch.tensor(list(names)))


def png16(path, pixels):
    """Pillow writes no colour of 16 bits."""

    def chunk(kind, content):
        body = kind + content
        return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))

    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in pixels)
    head = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, 2, 0, 0, 0)
    parts = chunk(b"IHDR", head), chunk(b"IDAT", zlib.compress(lines)), chunk(b"IEND", b"")
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


@pytest.mark.parametrize("seed", range(4))
def test_one_image_in_each_container(seed):
    rng = np.random.default_rng(seed)
    grey = rng.integers(0, 256, rng.integers(33, 50, 2), np.uint8)
    deep, twelve = grey * np.uint16(257), (grey * (4095 / 255)).round().astype(np.uint16)
    colour = np.stack([deep] * 3, -1)
    for suffix in ("png", "bmp", "tif", "pgm", "gif"):
        Image.fromarray(grey).save(f"8.{suffix}")
    Image.fromarray(grey).convert("RGBA").save("alpha.webp", lossless=True)
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(grey)).save("turned.png", exif=exif)
    Image.fromarray(deep).save("16.png"), Image.fromarray(twelve).save("12.png")
    png16("colour.png", colour), tifffile.imwrite("colour.tif", colour)
    tifffile.imwrite("planes.tif", colour.transpose(2, 0, 1), photometric="rgb", planarconfig=2)
    tifffile.imwrite("turned.tif", np.rot90(colour), extratags=[(274, "H", 1, 6)])
    tifffile.imwrite("negative.tif", ~deep, photometric="miniswhite")
    tifffile.imwrite("negative8.tif", ~grey, photometric="miniswhite")
    tifffile.imwrite("double.tif", grey / 255), tifffile.imwrite("int.tif", deep.astype("i4"))
    dicom("8.dcm", grey, 8), dicom("1.2.840.77", twelve), dicom("16.dcm", deep, 16)
    dicom("inverted.dcm", twelve, inverted=True)
    for syntax in (uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless):
        dicom(f"{syntax}.dcm", twelve, syntax=syntax)
    window = {"WindowCenter": 28, "WindowWidth": 256, "RescaleSlope": 0.5, "RescaleIntercept": -150}
    dicom("window.dcm", 2 * grey.astype(int) + 100, **window)
    nifti("16.nii.gz", deep[None]), nifti("8.nii", grey[None])

    files = sorted(Path().iterdir())
    held = [grey, deep, twelve, grey / 255, grey.astype(int), colour, colour.transpose(2, 0, 1)]
    held += [Image.open(name) for name in ("8.gif", "turned.png", "negative.tif", "16.png")]
    expected = read_new(Path("8.png"))[1]
    for source in (*files, *([image] for image in held), deep[None], np.stack([grey] * 3, -1)):
        assert torch.allclose(read_new(source)[1], expected, atol=2e-4), source


def test_a_volume_is_the_same_however_it_lies_in_its_file():
    image = nibabel.load(nifti("axial.nii", VOLUME))
    nibabel.save(image.as_reoriented([[2, -1], [0, 1], [1, -1]]), "turned.nii.gz")
    series("axial", VOLUME), series("downwards", VOLUME[::-1], step=(0, 0, -1))
    sagittal = VOLUME.transpose(2, 0, 1)[:, ::-1]
    series("sagittal", sagittal, rows=(0, 0, -1), columns=(0, 1, 0), step=(1, 0, 0))
    dicom("frames.dcm", VOLUME), tifffile.imwrite("pages.tif", VOLUME)
    for source in (*sorted(Path().iterdir()), VOLUME[None], VOLUME[None, None]):
        inputs, _ = read_new(source)
        assert len(inputs) == 1
        np.testing.assert_allclose(inputs.slices(0, 8)[..., 0], VOLUME / 4095, atol=1e-6)


def test_pixels_are_made_square_and_thin_slices_are_averaged():
    volume = np.arange(64).repeat(32).reshape(64, 4, 8) * 60
    slices = read_new(series("ct", volume, rows=(0, 2, 0)))[0].slices(0, 8)
    assert slices.shape == (32, 8, 8, 1)
    np.testing.assert_allclose(slices[:, 0, 0, 0] * 4095, 30 + 120 * np.arange(32), rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_pydicoms_samples_give_its_pixels_or_a_cause():
    paths, compared = sorted(PYDICOM.glob("*.dcm")), 0
    for path, facts in zip(paths, survey(paths, None), strict=True):
        try:
            file = pydicom.dcmread(path)
            expected, mode = file.pixel_array, file.PhotometricInterpretation
        except Exception:
            assert facts.problem or facts.side, path.name
            continue
        assert not facts.problem, path.name
        if mode == "PALETTE COLOR":
            expected = apply_color_lut(expected, file)
        elif mode.startswith("MONO"):
            expected = apply_voi_lut(apply_modality_lut(expected, file), file)
        scan = read_file(path, 8)[0]
        ours = viewed([scan], PLAIN.model_copy(update={"window": ["each"] * (not scan.shown)}))
        if ours.size == expected.size and np.ptp(expected):
            sign, theirs = -1 if mode == "MONOCHROME1" else 1, expected.ravel().astype(float)
            slope, offset = np.polyfit(theirs, ours.ravel(), 1)
            assert sign * slope > 0, path.name
            assert np.abs(slope * theirs + offset - ours.ravel()).max() < 1e-5, path.name
            compared += 1
    assert compared > 45


def test_nibabels_samples_give_its_voxels_or_a_cause():
    paths, compared = sorted([*NIBABEL.glob("*.nii"), *NIBABEL.glob("*.nii.gz")]), 0
    for path, facts in zip(paths, survey(paths, None), strict=True):
        if facts.problem:
            assert "4 dimensions" in facts.problem or "CIFTI" in facts.problem
            continue
        expected = np.nan_to_num(nibabel.as_closest_canonical(nibabel.load(path)).get_fdata())
        expected = expected[::-1, ::-1].T - expected.min()
        ours = viewed([read_file(path, 8)[0]], PLAIN.model_copy(update={"window": ["each"]}))
        if ours.shape[:3] == expected.shape:
            np.testing.assert_allclose(ours[..., 0], expected / expected.max(), atol=1e-5)
            compared += 1
    assert compared >= 2


def archive(count=80):
    """Two images of each patient, without suffixes, and a third of them inverted."""
    for n in range(count):
        person = n // 2
        tags = {"PatientID": f"secret{person}", "PatientName": "Secret^Name"}
        tags |= {"Manufacturer": "AB"[person % 4 > 0], "PatientSex": "FM"[person % 3 > 0]}
        tags["PatientAge"] = f"{30 + person:03}Y" if person else "006M"
        path = f"pacs/{('dark', 'light')[person % 2]}/{person}/IM{n}"
        dicom(path, noise(n, 900 + 2200 * (person % 2)), inverted=n % 3 == 0, **tags)
    return "pacs"


def test_header_fields_serve_as_roles_and_patients_stay_whole():
    roles = "data.bias=sex", "data.client=Manufacturer", "data.audit=age", "data.bands=age:1,age:50"
    found = look(archive(), *roles)
    assert (list(found.shards), found.schema.biases) == (["A", "B"], {"sex": ["F", "M"]})
    assert np.bincount(dataset(found).audits["age"].codes).tolist() == [2, 38, 40]
    files = dataset(found).inputs.files
    assert len({(files[row][0].parent, split) for row, split in splits_of(found).items()}) == 40
    sent = [shard.describe() for shard in found.shards.values()], dataset(found).candidates()
    assert "secret" not in repr(sent).lower()
    for field in ("PatientName", "PatientID"):
        with pytest.raises(UserError, match="a setting can name: manufacturer"):
            look("pacs", f"data.audit={field}")


def test_a_run_on_dicom_predicts_files_of_any_kind(tmp_path):
    settings = (
        f"data.path={archive()}",
        "clients=2",
        "rounds=3",
        "model.width=0.2",
        "analysis=false",
    )
    predictor = Predictor(run(tmp_path / "run", *settings, preset=None).path)
    assert predictor.predict("pacs").labels == ["dark"] * 40 + ["light"] * 40
    Image.fromarray(noise(0, 3100)).save("12.png")
    assert predictor.predict(["12.png", dicom("new", noise(1, 900))]).labels == ["light", "dark"]
    assert stat.S_IMODE(Path("data/decoded").stat().st_mode) == 0o700


@pytest.mark.parametrize("listed", [False, True])
def test_a_series_is_one_row(listed):
    rows = [(f"ct/{n % 2}/{n}", n % 2) for n in range(24)]
    for n, (folder, _) in enumerate(rows):
        series(folder, noise(n, shape=(3, 8, 8)))
    shutil.copy(PYDICOM / "reportsi.dcm", "ct/0/0/report")
    pd.DataFrame(rows, columns=["scan", "label"]).to_csv("list.csv", index=False)
    source, few = "list.csv" if listed else "ct", ("clients=2", "partition.min_size=1")
    assert len(dataset(look(source, *few))) == 24
    Path("ct/1/3/IM1").write_bytes(Path("ct/1/3/IM1").read_bytes()[:-40])
    with pytest.raises(UserError, match=r"1 of 24 images(?s:.*)ct/1/3 \(a series\): IM1"):
        look(source, *few)


def test_all_bad_files_are_named_at_once_or_left_out():
    names = [dicom(f"{n}.dcm", noise(n)) for n in range(40)]
    pd.DataFrame({"file": names, "label": np.arange(40) % 2}).to_csv("list.csv", index=False)
    names[0].unlink(), names[5].write_text("broken"), names[9].write_bytes(b"")
    with pytest.raises(
        UserError, match=r"(?s)3 of 40.*line 2: .*0\.dcm.*5\.dcm.*line 11: .*9\.dcm"
    ):
        look("list.csv", "clients=2")
    found = look("list.csv", "clients=2", "data.skip_unreadable=true")
    assert set(range(40)) - splits_of(found).keys() == {0, 5, 9}
    assert says(found, "3 of 40 images are missing or cannot be read, and are left out")
    assert len(read_new(Path("list.csv").resolve(), found.config.data)[1]) == 37


def test_a_site_keeps_every_level_of_a_scan_and_asks_about_mixed_depths(tmp_path):
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    for n in range(20):
        Path(f"scans/{n % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.roll(ramp, n)).save(f"scans/{n % 2}/{n}.png")

    def first(**settings):
        data = DataSettings(name="image-folders", **settings)
        inputs = read_site(data, tmp_path / "scans", tmp_path, 0).dataset.inputs
        return inputs.encoder(image_encoding([3, 64, 64], "unit"))(torch.tensor([0]))[0, 0]

    np.testing.assert_allclose(first(), ramp / 4095, atol=1e-5)
    np.testing.assert_allclose(first(window=[1000, 2000]), (ramp / 1000 - 1).clip(0, 1), atol=1e-5)
    Image.fromarray(ramp * 16).save("scans/1/1.png")
    with pytest.raises(UserError, match=r"differ in their depth.*1\.png fits 0 to 65535"):
        first()
    np.testing.assert_allclose(first(window="each"), ramp / 4095, atol=1e-5)


def test_an_inverted_copy_is_a_repeat():
    files = [dicom("a", noise(0)), dicom("b", noise(0), inverted=True), dicom("c", noise(1))]
    one, inverted, other = (facts_of(*read_file(file, 32)).looks for file in files)
    assert one == inverted != other


def test_what_pydicom_and_nibabel_have_opened_is_read_as_its_file_is():
    flat, volume = dicom("a.dcm", VOLUME[0], inverted=True), nifti("a.nii", VOLUME)
    of_volumes = DataSettings(name="image-list", parsing={"volumes": True})
    for path, held in ((flat, pydicom.dcmread(flat)), (volume, nibabel.load(volume))):
        assert torch.equal(read_new([held])[1], read_new(path)[1])
    assert torch.equal(read_new(VOLUME, of_volumes)[1], read_new(volume)[1])
    assert len(read_new(VOLUME)[1]) == len(VOLUME)
