"""Renders chats with their template, and finds what the model must write."""
