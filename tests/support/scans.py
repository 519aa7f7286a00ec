"""Small DICOM and NIfTI files."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
from pydicom import uid


def dicom(path, pixels, bits=12, inverted=False, syntax=None, **tags):
    """`pixels` are as they are seen: an inverted file stores their negative."""
    file, photometric = pydicom.Dataset(), "MONOCHROME1" if inverted else "MONOCHROME2"
    file.SOPClassUID = uid.SecondaryCaptureImageStorage
    stored = np.asarray(2**bits - 1 - pixels if inverted else pixels)
    file.set_pixel_data(stored.astype(np.uint16 if bits > 8 else np.uint8), photometric, bits)
    file.update(tags)
    if syntax:
        file.compress(syntax)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return Path(path)


def series(folder, volume, rows=(0, 1, 0), columns=(1, 0, 0), step=(0, 0, 1), **tags):
    """Each direction points to the left, the back and the head. The names are in no order."""
    names, identity = np.random.default_rng(0).permutation(len(volume)), uid.generate_uid()
    for at, (name, pixels) in enumerate(zip(names, volume, strict=True)):
        lengths = [float(np.linalg.norm(axis)) for axis in (rows, columns)]
        cosines = [*np.divide(columns, lengths[1]), *np.divide(rows, lengths[0])]
        place = {"ImagePositionPatient": [float(at * part) for part in step]}
        place |= {"ImageOrientationPatient": list(map(float, cosines)), "PixelSpacing": lengths}
        dicom(Path(folder, f"IM{name}"), pixels, SeriesInstanceUID=identity, **place | tags)
    return Path(folder)


def nifti(path, volume):
    """From [up, back, left], as it is seen, to NIfTI's [right, front, up]."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(volume.T[::-1, ::-1].copy(), np.eye(4)), path)
    return Path(path)
