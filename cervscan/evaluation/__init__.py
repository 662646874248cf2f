"""Scoring a model against labelled images, through the real scanning path."""
