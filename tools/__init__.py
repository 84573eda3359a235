"""Checks of the builds, which the Makefile runs; docs/development.md describes them."""
