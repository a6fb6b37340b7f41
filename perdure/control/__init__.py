"""What callers and clocks do to runs: send while one is busy, answer, retry, and bound them in dollars."""
