"""Fetch a benchmark from the mirrors that torchvision knows."""

import socket
from pathlib import Path

from fl_debias.base.errors import UserError


def download(family: str, folder: Path, what: str) -> None:
    from torchvision import datasets
    from torchvision.datasets.utils import download_and_extract_archive

    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(20)
    try:
        source = getattr(datasets, family)
        if hasattr(source, "tgz_md5"):  # building a CIFAR data set would unpickle its files
            download_and_extract_archive(source.url, folder, md5=source.tgz_md5)
        else:
            source(folder, download=True)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"{family} could not be downloaded. Put {what} in a folder and set data.path to it."
        ) from error
    finally:
        socket.setdefaulttimeout(previous)
