"""`sayso demo`: a real server, a real broker and the official client, in a scratch folder."""
