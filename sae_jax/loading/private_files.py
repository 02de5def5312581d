"""Keeps the user's text and paths out of an upload of an output directory."""

from etils import epath

from sae_jax.runtime import files

PRIVATE_PATTERNS = (
    "token_rows/",
    "seen_*",
    "checkpoints/",
    "tensorboard/",
    "config.json",
    "results.json",
    "report.html",
    ".lock",
)


def ignore_private_files(output_directory: epath.Path) -> None:
    """Append the missing patterns to the directory's .gitignore, which the Hub's uploads follow."""
    path = output_directory / ".gitignore"
    content = path.read_bytes() if path.exists() else b""
    lines = content.splitlines()
    if missing := [pattern for pattern in map(str.encode, PRIVATE_PATTERNS) if pattern not in lines]:
        separator = b"\n" if content and not content.endswith(b"\n") else b""
        files.write_bytes(path, content + separator + b"\n".join(missing) + b"\n")
