"""The papers' tables and figures. Only the recipes use this package."""
