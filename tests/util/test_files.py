"""The routine that writes every file, and the one that decodes every text."""

import os
from pathlib import Path

import pytest

from xraygrad._util import files
from xraygrad._util.text import decode

PATHS = [Path("a"), Path("b"), Path("c")]


@pytest.fixture(autouse=True)
def folder(cpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def snapshot():
    return {path.name: path.read_text() for path in Path().iterdir()}


def write_all():
    with files.writing(PATHS, lambda path: path.read_text() == "ours") as drafts:
        for draft in drafts:
            draft.write_text("new")


def test_ours_are_replaced_and_others_take_the_first_free_number(capsys):
    for name, text in {"a": "ours", "b": "theirs", "b.backup-1": "older"}.items():
        Path(name).write_text(text)
    write_all()
    assert snapshot() == {
        **dict.fromkeys("abc", "new"),
        "b.backup-1": "older",
        "b.backup-2": "theirs",
    }
    (note,) = capsys.readouterr().out.splitlines()
    assert note == "b is not a result of xraygrad, so it was moved to b.backup-2"


@pytest.mark.skipif(os.name != "posix", reason="needs links and named pipes")
def test_a_pipe_a_dangling_link_and_an_unreadable_file_are_kept():
    os.mkfifo("a")
    Path("b").symlink_to("nowhere")
    Path("c").write_bytes(b"\xff\x81")
    write_all()
    assert Path("a.backup-1").is_fifo()
    assert Path("b.backup-1").readlink() == Path("nowhere")
    assert Path("c.backup-1").read_bytes() == b"\xff\x81"
    assert not Path("nowhere").exists()


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("after_moving", [False, True])
@pytest.mark.parametrize("step", range(5))
def test_a_failure_at_any_rename_leaves_the_folder_as_it_was(
    step, after_moving, failure, monkeypatch, capsys
):
    Path("a").write_text("ours")
    Path("b").write_text("theirs")
    calls, replace = iter(range(99)), Path.replace

    def failing(source, target):
        fails = next(calls) == step
        if after_moving or not fails:
            replace(source, target)
        if fails:
            raise failure

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(failure):
        write_all()
    assert snapshot() == {"a": "ours", "b": "theirs"}
    assert not capsys.readouterr().out


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot sync a folder")
def test_each_file_is_synced_before_it_appears_and_the_folder_after(monkeypatch):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, sum(map(Path.exists, PATHS))))
    )
    write_all()
    assert synced == [*((path.stat().st_ino, 0) for path in PATHS), (Path().stat().st_ino, 3)]


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize(("output", "source"), ["ab", "ba"])
def test_an_input_is_refused_under_any_name(link, output, source):
    Path("a").write_text("measured")
    link("a", "b")
    with pytest.raises(ValueError, match=f"{output}: the output would overwrite .* {source}"):
        files.check_destinations([Path("c"), Path(output)], ["absent", source], ValueError)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["", "1", "0°\r\n", "°", "1\xa0°\n2\xa0°\n", "µm", "“Å” – 1.2"])
@pytest.mark.parametrize("repeats", [1, 3000])
def test_short_and_numeric_text_is_decoded_exactly(text, encoding, repeats):
    assert decode((text * repeats).encode(encoding)) == text * repeats


def test_any_bytes_become_text():
    assert decode(bytes(range(256))) == bytes(range(256)).decode("latin-1")
