"""From messages as people save them to token ids, for any task that trains on chats.

The rule is that each assistant turn is learned as the model would write it, after the context that the model would be
given at inference.
"""
