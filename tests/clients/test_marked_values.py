"""Every reply of sites with the default policy, read for values that point to a person."""

from pathlib import Path

import pytest

from tests.support.grid import SiteGrid
from tests.support.marked import as_images, as_table, as_texts, marks, marks_in, write_marked


@pytest.mark.parametrize("form", [as_table, as_texts, as_images])
def test_no_reply_and_no_other_machine_holds_a_marked_value(form):
    (data, settings), sent = write_marked(form), []

    def watch(message, reply):
        sent.append(reply.content["config"]["json"].encode() + reply.content["arrays"]["all"].data)
        return reply

    grid = SiteGrid(data, Path("state").resolve(), watch).deploy(private=True)
    folder = grid.finish(grid.prepare(Path("run"), None, *settings, "privacy.secure=true"))
    assert folder.summary()["status"] == "completed"
    assert b"sick" in b"".join(sent)  # what does leave can be read here
    assert marks_in(b"".join(sent)) == marks(folder.path) == set()
    for site, path in data.items():
        assert marks(grid.state(site), path.parent) == {site}
