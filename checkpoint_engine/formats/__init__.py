"""What is stored or sent, as its writer and its readers both know it. None of it imports torch."""
