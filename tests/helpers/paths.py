"""Where the repository, the package and the tests' data are."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT, DATA = TESTS.parent, TESTS / "data"
PACKAGE = ROOT / "rnncells"
