"""Reads the dependencies from requirements.txt. All other metadata is in pyproject.toml."""

from pathlib import Path

from setuptools import setup

# The pip that ships with older Pythons fetches every dependency before it checks requires-python, and may
# fail on one of them instead. With this marker it has none to fetch, and names the required Python at once.
MARKER = "python_version >= '3.14'"

requirements = Path(__file__).with_name("requirements.txt").read_text().splitlines()
setup(install_requires=[f"{line}; {MARKER}" for line in requirements if line and not line.startswith("#")])
