"""The ranks of one job: how they meet, agree, notice failures and move bytes."""
