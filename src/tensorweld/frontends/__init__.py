"""Importers, and the registry of operator adapters that they share."""
