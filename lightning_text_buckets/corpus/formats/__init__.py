"""Reads bytes as blocks of rows, with one file for each format."""
