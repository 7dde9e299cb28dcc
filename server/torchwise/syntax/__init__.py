"""Splits a file into units, parses them with libcst and maps nodes to spans."""
