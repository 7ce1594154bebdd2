"""What every process needs: deadlines, settings, messages, sockets and threads. None of it imports torch."""
