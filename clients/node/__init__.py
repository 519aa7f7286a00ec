"""Who a node answers for, and what it keeps between messages."""
