"""From rows to records: texts, pairs and chats."""
