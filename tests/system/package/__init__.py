"""Tests of the built .deb and .rpm."""
