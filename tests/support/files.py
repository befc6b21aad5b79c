"""Snapshots of directories."""


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_symlink() or path.is_file())
    return {str(p.relative_to(directory)): (p.is_symlink(), p.read_bytes()) for p in paths}
