"""Local files, and what is particular to fsspec."""

import os
import zipfile

import pytest
from fsspec.implementations.local import LocalFileSystem

from distread.errors import AccessDeniedError, ObjectChangedError
from distread.storage.local import read_ranges


def test_local_listing_follows_links_without_looping(tmp_path, open_client):
    for name in ("data/b", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "file").write_bytes(b"x")
    (tmp_path / "data/a").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/b/loop").symlink_to(tmp_path / "data")
    (tmp_path / "data/broken").symlink_to(tmp_path / "nowhere")
    os.mkfifo(tmp_path / "data/pipe")
    client = open_client(f"{tmp_path}/data/")
    assert list(client.list()) == ["a/file", "b/file"]
    assert [page.requests for page in client.pages()] == [0]


def test_read_ranges(tmp_path, open_client):
    (tmp_path / "file").write_bytes(b"0123456789")
    info, into = open_client(f"{tmp_path}/").tail("file")[0], bytearray(6)
    read_ranges(info, [(7, 10), (4, 4), (0, 2)], memoryview(into))
    assert into == b"78901\0"
    (tmp_path / "new").write_bytes(b"9876543210")
    (tmp_path / "new").replace(tmp_path / "file")
    with pytest.raises(ObjectChangedError, match="file"):
        read_ranges(info, [(0, 2)], memoryview(into))


@pytest.mark.skipif(os.getuid() == 0, reason="root may read anything")
def test_an_unreadable_file(tmp_path, open_client):
    (tmp_path / "file").write_bytes(b"x")
    (tmp_path / "file").chmod(0)
    with pytest.raises(AccessDeniedError):
        open_client(f"{tmp_path}/").tail("file")


def test_a_folder_that_cannot_be_listed_is_not_left_out(tmp_path, open_client):
    class Guarded(LocalFileSystem):
        def ls(self, path, **options):
            if path.endswith("private"):
                raise PermissionError
            return super().ls(path, **options)

    (tmp_path / "private").mkdir()
    with pytest.raises(AccessDeniedError):
        open_client(f"{tmp_path}/", None, Guarded()).list()


def test_chained_urls(sim, open_client, tmp_path):
    with zipfile.ZipFile(sim.root / "lake/archive.zip", "w") as archive:
        archive.writestr("inner/file", b"data")
    options = {"s3": sim.storage_options}
    client = open_client("zip://inner/::s3://lake/archive.zip", options)
    assert client.read(client.list()["file"], 1, 3) == b"at"
    with zipfile.ZipFile(tmp_path / "local.zip", "w") as archive:
        archive.writestr("old", b"data")
    assert list(open_client(f"zip://::{tmp_path}/local.zip").list()) == ["old"]
    with zipfile.ZipFile(tmp_path / "local.zip", "w") as archive:
        archive.writestr("new", b"data")
    assert list(open_client(f"zip://::{tmp_path}/local.zip").list()) == ["new"]
    cached = open_client(
        "simplecache::s3://lake/", options | {"simplecache": {"cache_storage": str(tmp_path)}}
    )
    assert cached.tail("archive.zip", 22)[1].startswith(b"PK")
