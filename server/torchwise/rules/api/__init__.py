"""Dated, removed and unsafe interfaces."""
