"""Who waits on which Python object, who holds it, and who can reach it. All is read from memory."""
