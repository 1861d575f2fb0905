"""From files as users have them to conversations."""
