import pytest

from tidegate.output_files import write_output


def test_a_write_that_breaks_off_leaves_the_old_file_and_nothing_else(tmp_path):
    def pieces():
        yield "half"
        raise KeyboardInterrupt

    (path := tmp_path / "profile.json").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_output(path, pieces())
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_link_is_written_through_and_stays_a_link(tmp_path):
    (target := tmp_path / "target").write_text("old")
    (link := tmp_path / "link").symlink_to(target)
    write_output(link, ["new"])
    assert (link.is_symlink(), target.read_text()) == (True, "new")
