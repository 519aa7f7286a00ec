"""`copies`: find and remove what was derived from a user's data, and kept to save time."""

import shutil
from pathlib import Path

from fl_debias.base.errors import UserError
from fl_debias.config.layers import read_file
from fl_debias.data.copies import copies_in
from fl_debias.folders.deployment import SiteFolder


def find_copies(path: Path, remove: bool) -> str:
    folder = copies_in(_cache(path)).absolute()
    files = [own for own in folder.rglob("*") if own.is_file()]
    if not files:
        return f"There are no decoded images or cached features in {folder}."
    megabytes = sum(own.stat().st_size for own in files) / 1e6
    found = f"decoded images and cached features: {len(files):,} files, {megabytes:,.1f} MB"
    if not remove:
        return f"{folder} holds {found}. --remove deletes them."
    shutil.rmtree(folder)
    return f"Removed {folder}, which held {found}."


def _cache(path: Path) -> Path:
    if (site := SiteFolder(path)).node_config.is_file():
        return site.node().cache
    if (config := path / "config.yaml").is_file():
        if cache := read_file(config)[0].get("data.cache"):
            return Path(cache)
        raise UserError(f"The run {path} names no data.cache. At a site, give the site's folder.")
    if not path.is_dir():
        raise UserError(f"There is no folder {path}.")
    return path
