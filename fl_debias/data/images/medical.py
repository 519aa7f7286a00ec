"""DICOM and NIfTI files."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fl_debias.base.imports import import_extra
from fl_debias.data.dataset import Array
from fl_debias.data.images.scan import NoImage, Scan, between, require_size

DICOM_SUFFIXES, NIFTI_SUFFIXES = (".dcm", ".dicom", ".ima"), (".nii", ".nii.gz")
PATIENT, SERIES = "PatientID", "SeriesInstanceUID"
# The only fields that a setting can name, each with a short name.
FIELDS = {
    "Manufacturer": "manufacturer",
    "ManufacturerModelName": "scanner",
    "InstitutionName": "institution",
    "StationName": "station",
    "Modality": "modality",
    "BodyPartExamined": "body_part",
    "ViewPosition": "view",
    "ImageLaterality": "laterality",
    "PatientSex": "sex",
    "PatientAge": "age",
}
GROUPS = {PATIENT: "patient", "StudyInstanceUID": "study", SERIES: "series"}  # data.group alone
_AXIAL, _SLICED = (1, 0, 0, 0, 1, 0), ("CT", "MR", "PT")
_AGE_UNITS = {"D": 365.25, "W": 52.18, "M": 12, "Y": 1, "": 1}


def is_dicom(path: Path) -> bool:
    """Archives export files without a suffix, or with a UID for a name."""
    if path.name.lower().endswith(DICOM_SUFFIXES):
        return True
    try:
        with path.open("rb") as file:
            start = file.read(132)
    except OSError:
        return False
    return start[128:] == b"DICM" or bool(re.match(rb"[\x02\x08]\0[\0-\x18]\0", start))


def read_dicom(path: Path) -> Scan:
    return of_dicom(import_extra("pydicom", "medical").dcmread(path, force=True))


def of_dicom(file: Any) -> Scan:
    import pydicom

    if not any(name in file for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        kind = file.get("SOPClassUID") or file.file_meta.get("MediaStorageSOPClassUID")
        if kind and "Rows" not in file and "Image" not in kind.name:
            raise NoImage(f"it holds no image, but is a DICOM {kind.name}")
        raise ValueError("it has no pixel data, so it is cut short or is no DICOM image")
    if "TransferSyntaxUID" not in file.file_meta:  # a file without its preamble
        is_implicit, is_little = file.original_encoding
        ending = "" if is_implicit else ".1" if is_little else ".2"
        file.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian + ending
    require_size(int(file.get("NumberOfFrames") or 1), file.Rows, file.Columns)
    stored, photometric = file.pixel_array, file.PhotometricInterpretation
    shown: Callable[[Array], Array] | None
    if photometric == "PALETTE COLOR":
        values = pydicom.pixels.apply_color_lut(stored, file)[..., :3]
        values = values.reshape(-1, file.Rows, file.Columns, 3)
        shown = between(0, 255 if values.max() <= 255 else 65535)  # whatever the table declares
    elif file.SamplesPerPixel > 1:
        values = stored.reshape(-1, file.Rows, file.Columns, 3)
        shown = between(0, 2**file.BitsStored - 1)
    else:
        values, shown = _grey(file, stored.reshape(-1, file.Rows, file.Columns, 1))
    is_negative = photometric == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE"
    return Scan(values, shown, is_negative, *_geometry(file, len(values)), _header(file))


def _tags(file: Any, group: str, frame: int) -> Any:
    """Enhanced files keep a group of tags for each frame, or once for all frames."""
    for name, at in (("PerFrame", frame), ("Shared", 0)):
        items = file.get(f"{name}FunctionalGroupsSequence") or ()
        if at < len(items) and items[at].get(group):
            return items[at].get(group)[0]
    return file


def _grey(file: Any, stored: Array) -> tuple[Array, Callable[[Array], Array] | None]:
    """The values in the modality's unit, such as Hounsfield's, and how the tags show them."""
    from pydicom.pixels import apply_modality_lut

    def rescaled(values: Array, frame: int) -> Array:
        tags = _tags(file, "PixelValueTransformationSequence", frame)
        is_given = tags.get("ModalityLUTSequence") or tags.get("RescaleSlope") is not None
        return apply_modality_lut(values, tags) if is_given else values

    values = np.stack([rescaled(frame, at) for at, frame in enumerate(stored)])
    windows = [_window(_tags(file, "FrameVOILUTSequence", at), file) for at in range(len(stored))]
    if all(windows):
        return values, lambda v: np.stack([w(f) for w, f in zip(windows, v, strict=True) if w])
    if table := file.get("ModalityLUTSequence"):
        return values, between(0, 2 ** table[0].LUTDescriptor[2] - 1)
    if (bits := file.get("BitsStored") or 32) >= 16:  # it says nothing of how many are in use
        return values, None
    ends = np.array([0, 2**bits - 1]) - file.PixelRepresentation * 2 ** (bits - 1)
    return values, between(*sorted(rescaled(ends, 0).tolist()))


def _window(tags: Any, file: Any) -> Callable[[Array], Array] | None:
    from pydicom import Dataset
    from pydicom.pixels import apply_voi, apply_windowing

    if (table := tags.get("VOILUTSequence")) and table[0].get("LUTData") is not None:
        show = between(0, 2 ** table[0].LUTDescriptor[2] - 1)
        holder = Dataset({tags["VOILUTSequence"].tag: tags["VOILUTSequence"]})
        holder.file_meta = file.file_meta
        return lambda values: show(apply_voi(values.round().astype(np.int64), holder))
    if tags.get("WindowCenter") is None or not tags.get("WindowWidth"):
        return None
    unit = Dataset()  # pydicom's output spans the stored bits, so one bit gives 0 to 1
    unit.PhotometricInterpretation, unit.BitsStored, unit.PixelRepresentation = "MONOCHROME2", 1, 0
    unit.WindowCenter, unit.WindowWidth = tags.WindowCenter, tags.WindowWidth
    is_narrow = np.ravel(tags.WindowWidth)[0] <= 1  # as for fractions, where LINEAR is undefined
    unit.VOILUTFunction = "LINEAR_EXACT" if is_narrow else tags.get("VOILUTFunction") or "LINEAR"
    return lambda values: apply_windowing(values, unit)


def _geometry(file: Any, frames: int) -> tuple[Array | None, Array | None]:
    """A Scan's steps and origin."""
    cosines = _tags(file, "PlaneOrientationSequence", 0).get("ImageOrientationPatient")
    plane = np.array(cosines if np.size(cosines) == 6 else _AXIAL, float).reshape(2, 3)[::-1]
    spacing = _tags(file, "PixelMeasuresSequence", 0).get("PixelSpacing") or [1, 1]
    plane = plane * np.array(spacing, float).reshape(-1, 1)
    places = (_tags(file, "PlanePositionSequence", at) for at in (0, frames - 1))
    first, last = (place.get("ImagePositionPatient") for place in places)
    if np.size(first) != 3 or np.size(last) != 3:
        number = file.get("InstanceNumber") if file.get("Modality") in _SLICED else None
        if (depth := file.get("SliceLocation", number)) is None:
            return None, None
        first = last = np.cross(*plane[::-1]) * float(depth)
    step = (np.array(last, float) - np.array(first, float)) / max(1, frames - 1)
    if frames == 1:
        return np.stack([step, *plane]), np.array(first, float)
    return np.stack([step, *plane]) if step.any() else None, None


def _header(file: Any) -> dict[str, str]:
    header = {n: str(file.get(n) or "").strip() for n in (*FIELDS, *GROUPS, "InstanceNumber")}
    if age := re.fullmatch(r"(\d+) ?([DWMY]?)", header["PatientAge"].upper()):
        header["PatientAge"] = f"{int(age[1]) / _AGE_UNITS[age[2]]:.4g}"
    header["ImageLaterality"] = header["ImageLaterality"] or str(file.get("Laterality") or "")
    return {name: value for name, value in header.items() if value}


def read_nifti(path: Path) -> Scan:
    return of_nifti(import_extra("nibabel", "medical").load(path))


def of_nifti(image: Any) -> Scan:
    if not hasattr(image, "affine"):
        raise ValueError("it is a CIFTI file, which holds surfaces and no volume")
    space, count = (*image.shape, 1, 1)[:3], int(np.prod(image.shape[3:]))
    if count > 1:
        raise ValueError(f"it has 4 dimensions, with {count} volumes. Save the one that you mean")
    require_size(space[2], *space[:2])
    values = np.asarray(image.dataobj).reshape(space)
    if values.dtype.names:  # red, green and blue
        values = np.stack([values[name] for name in values.dtype.names[:3]], -1)
    elif values.dtype.kind == "f":  # NaN marks what lies outside a mask
        values = np.where(np.isnan(values), min(0, np.nanmin(values)), values)
    steps = image.affine[:3, :3].T * [-1, -1, 1]  # NIfTI counts to the right and the front
    return Scan.of(values.reshape(*space, -1), steps=steps)
