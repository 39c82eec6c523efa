"""Prompts with completions, chats and plain text, for a decoder-only model."""
