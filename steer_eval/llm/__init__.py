"""The one cached chat client."""
