"""Screening many slides into one results folder."""
