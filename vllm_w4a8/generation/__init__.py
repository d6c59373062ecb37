"""Chats that a model writes itself, to be calibrated or scored on."""
