"""The Realtime protocol. The server keeps the items, and each response is a chat over all of them."""
