"""The review station: a results folder, served as a web application."""
