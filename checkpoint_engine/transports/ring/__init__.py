"""The streamed route: NCCL or gloo carries buckets into a ring that the rank shares with its worker."""
